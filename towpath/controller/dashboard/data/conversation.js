// A chat with one model, which the controller relays. It goes on while other pages are open.

import { errorIn } from "./api.js";

export class Conversation {
  /** Each has a `prompt`, and the `reply`, `reasoning` and `error` that have come so far. */
  turns = [];
  #request = null;

  constructor(session, model) {
    this.session = session;
    this.model = model;
  }

  get busy() {
    return this.#request !== null;
  }

  /** What a request with this prompt would carry. Turns without a reply are left out. */
  messages(prompt, turns = this.turns) {
    const earlier = turns.filter((turn) => turn.reply);
    return [
      ...earlier.flatMap((turn) => [
        { role: "user", content: turn.prompt },
        { role: "assistant", content: turn.reply },
      ]),
      { role: "user", content: prompt },
    ];
  }

  async send(prompt) {
    const body = { model: this.model, messages: this.messages(prompt) };
    const turn = { prompt, reply: "", reasoning: "", error: "", sentAt: Date.now() };
    this.#request = new AbortController();
    const { signal } = this.#request;
    this.turns.push(turn);
    this.session.redraw();
    try {
      const response = await this.session.api.open("POST", "v1/chat", body, signal);
      await this.#read(response, turn);
    } catch (error) {
      turn.error = signal.aborted ? "Stopped." : error.message;
      this.stop();
    }
    this.#request = null;
    this.session.redraw();
  }

  stop() {
    this.#request?.abort();
  }

  async #read(response, turn) {
    if (response.headers.get("Content-Type") !== "text/event-stream")
      throw new Error("The server did not stream its reply; it may not be a chat model.");
    let finished = false;
    for await (const data of eventData(response.body)) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(errorIn(chunk) ?? data);
      const { delta, finish_reason: finishReason } = chunk.choices?.[0] ?? {};
      turn.reply += delta?.content ?? "";
      turn.reasoning += delta?.reasoning_content ?? delta?.reasoning ?? "";
      finished ||= Boolean(finishReason);
      this.session.redraw();
    }
    if (!finished) throw new Error("The reply broke off before its end.");
  }
}

/** The `data` lines of server-sent events, until the stream ends or breaks. */
async function* eventData(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield line.slice(5).trim();
  }
}
