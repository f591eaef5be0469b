// A chat box for any model, with the same request as curl and as Python.

import { mayChat, followOutput, modelState, news } from "../data/apps.js";
import { Conversation, lastModel } from "../data/conversation.js";
import { Polled } from "../data/polling.js";
import { html } from "../dom.js";
import { appLink, badge, button, copyable, muted, notice } from "../parts/elements.js";
import { remark, section } from "../parts/elements.js";
import { byName, duration } from "../parts/format.js";
import { curl, endpointUrl, python } from "../parts/snippets.js";

/** By session, so that a chat outlasts a visit to another page but not a sign-out. */
const conversations = new WeakMap();

/** For each model, the name and status of its app. */
const modelsIn = ({ apps }) =>
  new Map(byName(apps).flatMap((pair) => pair[1].models.map((model) => [model, pair])));

/** The last one used, or else one that has made tokens, or whose name does not rule it out. */
function firstChoice(models, usage) {
  const writers = new Set(usage.filter((row) => row.output_tokens).map((row) => row.model));
  const merit = (model) =>
    8 * (model === lastModel()) +
    4 * writers.has(model) +
    2 * mayChat(model) +
    (modelState(models.get(model)[1]) === "LOADED");
  return [...models.keys()].sort((a, b) => merit(b) - merit(a))[0];
}

export function chatPage(context) {
  const { session, redraw } = context;
  if (!session.isAdmin) return () => notice("This page needs an admin's token.");
  const endpoint = new Polled(context, 5000, () => session.api.get("v1/endpoint"));
  const usage = new Polled(context, 60_000, () => session.api.get("v1/usage"));
  if (!conversations.has(session)) conversations.set(session, new Conversation(session));
  const conversation = conversations.get(session);
  const withOutput = followOutput(context, () => {
    const pair = modelsIn(session.status).get(conversation.model);
    return pair ? [pair] : [];
  });
  let draft = "";

  /** Makes a handler that changes the conversation. */
  const changing = (change) => (event) => {
    change(event);
    redraw();
  };

  function onsubmit(event) {
    event.preventDefault();
    if (conversation.busy || !draft.trim()) return;
    conversation.send(draft);
    event.target.reset();
    draft = "";
  }

  function promptForm() {
    const box = html("textarea", {
      rows: 2,
      "aria-label": "Message",
      placeholder: "Write a message",
      oninput({ target }) {
        draft = target.value;
        redraw();
      },
      onkeydown(event) {
        if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
        event.preventDefault();
        event.target.form.requestSubmit();
      },
    });
    const action = conversation.busy
      ? // The second half of a double click on Send lands on this button.
        button("Stop", ({ detail }) => detail < 2 && conversation.stop())
      : html("button", { class: "primary" }, "Send");
    return html("form", { onsubmit }, box, action);
  }

  /** The request that is being typed, or else the last one that was sent. */
  function snippets() {
    if (!endpoint.value) return notice(endpoint.error);
    const { turns, model } = conversation;
    const messages =
      draft || !turns.length
        ? conversation.messages(draft || "Hello")
        : conversation.messages(turns.at(-1).prompt, turns.slice(0, -1));
    const url = endpointUrl(session.status.nodes, endpoint.value.route);
    const request = { url, needsKey: endpoint.value.needs_key, model, messages };
    return [copyable("curl", curl(request)), copyable("Python", python(request))];
  }

  return () => {
    const models = modelsIn(session.status);
    // A chat that has begun outlasts its model, so that it never passes to another one unasked.
    if (!conversation.turns.length && !models.has(conversation.model)) {
      if (!models.size) {
        draft = "";
        return section("Chat", null, remark("No app has `models` yet."));
      }
      if (!usage.value && !usage.error) return null;
      conversation.choose(firstChoice(models, usage.value?.usage ?? []));
    }
    const [name, status] = models.get(conversation.model) ?? [];
    const app = status && withOutput(name, status);
    const offered = new Set(models.keys()).add(conversation.model);
    // Without a `value`, an option would have its text with the spaces collapsed.
    const option = (value) =>
      html("option", { "data-key": value, value, selected: value === conversation.model }, value);
    const oninput = changing(({ target }) => conversation.choose(target.value));
    const controls = [
      badge(app ? modelState(app) : "GONE"),
      html("select", { "aria-label": "Model", oninput }, [...offered].map(option)),
      button(
        "New chat",
        changing(() => conversation.clear()),
      ),
    ];
    const box = [transcript(conversation, name, app), promptForm()];
    return html(
      "div",
      { class: "columns" },
      section("Chat", controls, html("div", { class: "card chat" }, box)),
      section("The same request in code", null, snippets()),
    );
  };
}

function transcript({ turns, busy, model }, name, app) {
  const entries = turns.map((turn, index) => {
    const { prompt, reply, reasoning, error } = turn;
    // The endpoint tells clients little, and status has the reason that an admin can act on.
    const isStuck = turn === turns.at(-1) && turn.model === model && !reply && app?.blocked;
    const waits = busy && turn === turns.at(-1) && !reply && !reasoning;
    return [
      index > 0 && turn.model !== turns[index - 1].model && remark(`Now with ${turn.model}.`),
      html("p", { class: "prompt" }, prompt),
      reasoning && html("p", { class: "reasoning muted" }, reasoning),
      reply && html("p", { class: "reply" }, reply),
      waits && progress(turn, turn.model, name, turn.model === model && app),
      notice(error && isStuck ? `${model} cannot start: ${app.message}` : error),
    ];
  });
  const hint = muted(`Messages go to ${model} through the controller, and need no key.`);
  return html("div", { class: "transcript" }, html("div", {}, turns.length ? entries : hint));
}

function progress({ sentAt }, model, name, app) {
  const waking = app && modelState(app) !== "LOADED";
  const elapsed = duration((Date.now() - sentAt) / 1000);
  return html(
    "div",
    { class: "progress" },
    html("p", { class: "moving" }, `${waking ? "Waking" : "Waiting for"} ${model}… ${elapsed}`),
    waking && app.message && html("p", { class: "muted" }, appLink(name), ": ", news(app)),
  );
}
