import sys

from towpath.gateway.worker import main

main(sys.argv[1], int(sys.argv[2]))
