// A chat, which the controller relays. It outlasts other pages, a change of model and a reload.

import { errorIn } from "./api.js";

const SAVED = "towpath-chat";
const LAST_MODEL = "towpath-model";

/** The model that last answered in this browser. */
export const lastModel = () => localStorage.getItem(LAST_MODEL);

export class Conversation {
  /** Each has a `model`, a `prompt`, and the `reply`, `reasoning` and `error` so far. */
  turns = [];
  #request = null;

  constructor(session) {
    this.session = session;
    Object.assign(this, JSON.parse(sessionStorage.getItem(SAVED)));
  }

  choose(model) {
    this.model = model;
    this.#save();
  }

  clear() {
    this.stop();
    this.turns = [];
    this.#save();
  }

  /** A reply that is still coming is saved as it will be after a reload. */
  #save() {
    const ended = (turn) => (turn.ended ? turn : { ...turn, ended: true, error: "Stopped." });
    const saved = { model: this.model, turns: this.turns.map(ended) };
    if (!this.session.hasEnded) sessionStorage.setItem(SAVED, JSON.stringify(saved));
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
    const { model } = this;
    const body = { model, messages: this.messages(prompt) };
    const turn = { model, prompt, reply: "", reasoning: "", error: "", sentAt: Date.now() };
    this.#request = new AbortController();
    const { signal } = this.#request;
    this.turns.push(turn);
    this.#save();
    this.session.redraw();
    try {
      const response = await this.session.api.open("POST", "v1/chat", body, signal);
      await this.#read(response, turn);
      if (turn.reply) localStorage.setItem(LAST_MODEL, model);
      else turn.error ||= "The reply is empty.";
    } catch (error) {
      turn.error = signal.aborted ? "Stopped." : error.message;
      this.stop();
    }
    [this.#request, turn.ended] = [null, true];
    this.#save();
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
      if (finishReason === "length") turn.error = "The reply was cut at the model's token limit.";
      if (finishReason === "content_filter") turn.error = "The reply was cut by a content filter.";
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
