// The test service for Node. tests/real/test_web_servers.py describes it.
import { createServer } from "node:http";
import { buffer } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";

const { HOST, PORT, VERSION } = process.env;

createServer(async (request, response) => {
  response.setHeader("x-version", VERSION);
  if (request.url !== "/events") {
    return response.end(String((await buffer(request)).length));
  }
  for (let number = 0; number < 5; number++) {
    response.write(`data: ${number}\n\n`);
    await setTimeout(30);
  }
  response.end();
}).listen(PORT, HOST);
