// Each way in which the official JavaScript clients name a model or carry a key.
import Anthropic from "@anthropic-ai/sdk";
import OpenAI, { AzureOpenAI, toFile } from "openai";
import { OpenAIRealtimeWebSocket } from "openai/realtime/websocket";

globalThis.callAll = async (url, apiKey, model) => {
  const options = { apiKey, maxRetries: 0, dangerouslyAllowBrowser: true };
  const openai = new OpenAI({ ...options, baseURL: `${url}/v1` });
  const azure = new AzureOpenAI({ ...options, baseURL: `${url}/v1`, apiVersion: "v1" });
  const anthropic = new Anthropic({ ...options, baseURL: url });
  const messages = [{ role: "user", content: "Hi" }];
  const file = await toFile(new Uint8Array(2000), "a.wav");
  const transcription = { type: "transcription", audio: { input: { transcription: { model } } } };
  const calls = {
    json: () => openai.chat.completions.create({ messages, model }),
    azure: () => azure.responses.create({ input: "Hi", model }),
    anthropic: () => anthropic.messages.create({ messages, model, max_tokens: 1 }),
    upload: () => openai.audio.transcriptions.create({ file, model }),
    session: () => openai.realtime.clientSecrets.create({ session: { type: "realtime", model } }),
    transcription: () => openai.realtime.clientSecrets.create({ session: transcription }),
    get: () => openai.chat.completions.list({ model }),
    delete: () => openai.videos.delete("v1", { query: { model } }),
  };
  const seen = {};
  for (const [name, call] of Object.entries(calls)) {
    seen[name] = await call().asResponse().then((reply) => reply.json(), String);
  }
  // This client carries its key as a WebSocket protocol. It always asks for TLS.
  const Plain = globalThis.WebSocket;
  globalThis.WebSocket = class extends Plain {
    constructor(address, ...rest) {
      super(address.replace("wss:", "ws:"), ...rest);
    }
  };
  const realtime = new OpenAIRealtimeWebSocket({ model, dangerouslyAllowBrowser: true }, openai);
  seen.websocket = await new Promise((resolve) => {
    realtime.on("event", resolve).on("error", (error) => resolve(String(error)));
  });
  realtime.close();
  return seen;
};
