"""How a server is told to give up its GPU memory without exiting, and to take it back."""

from pydantic import ByteSize, Field

from towpath.config.requests import Requests
from towpath.config.strict import Strict
from towpath.config.units import PositiveDuration, Size


class Sleep(Strict):
    request: Requests = Field(min_length=1, description="What puts a replica to sleep.")
    wake: Requests = Field(min_length=1, description="What wakes it.")
    gpu_memory: Size = Field(ByteSize(0), description="What it keeps on each GPU while asleep.")
    timeout: PositiveDuration = Field(60, description="Time to fall asleep, and time to wake.")
