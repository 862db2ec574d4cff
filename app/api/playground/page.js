// Joins the page's controls to the server.

import { asCurl, stream } from "./client.js";
import { fitContext } from "./context.js";
import { Attachments, userMessage } from "./images.js";
import { Monitor } from "./monitor.js";
import { inspectTokens } from "./probability.js";
import { load, save } from "./storage.js";
import { Turn } from "./turn.js";

const $ = (id) => document.getElementById(id);
const mode = () => $("modes").querySelector(":checked").value;
const modeButton = (value) => $("modes").querySelector(`[value=${value}]`);
const keptFields = [...$("settings").elements].filter((field) => field.name); // the key has no name
const valueName = (field) => (field.type === "checkbox" ? "checked" : "value");

const monitor = new Monitor(showServer);
const attached = new Attachments($("images"));
let turns = []; // of both modes, without the one that is running
let running = null;
let lastRequest = null;
let failure = "";
let pickedModel = ""; // empty for the server's default

const shownTurns = () => turns.filter((turn) => turn.mode === mode());

// Requests

/** Gives a function that builds the request without the first so many turns. */
function requestBuilder(text, images) {
  const body = { stream: true };
  if (pickedModel) body.model = pickedModel;
  for (const { name, value, type } of $("numbers").querySelectorAll("input")) {
    if (value) body[name] = type === "number" ? Number(value) : BigInt(value);
  }
  const stop = $("stops").value.split("\n").filter(Boolean);
  if (stop.length) body.stop = stop.map((line) => line.replaceAll("\\n", "\n"));
  if (mode() !== "chat") return () => ({ path: "v1/completions", body: { prompt: text, ...body } });
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  const earlier = shownTurns();
  return (leftOut = 0) => {
    const history = earlier.slice(leftOut).flatMap((turn) => turn.messages);
    return { path: "v1/chat/completions", body: { messages: [...system, ...history, userMessage(text, images)], ...body } };
  };
}

function settingsAreValid() {
  if ($("settings").checkValidity()) return true;
  showSettings(true);
  return $("settings").reportValidity();
}

async function send() {
  const prompt = $("prompt").value;
  const images = mode() === "chat" ? attached.urls : [];
  if (running || !(prompt.trim() || images.length) || !settingsAreValid()) return;
  const turn = new Turn({ mode: mode(), prompt, images });
  const controller = new AbortController();
  $("transcript").append(turn.element);
  turn.element.scrollIntoView({ block: "end" });
  if (turn.mode === "chat") [$("prompt").value, attached.urls] = ["", []];
  failure = $("status").textContent = "";
  setRunning({ turn, controller });
  monitor.check();
  try {
    await answer(turn, controller.signal);
    turns.push(turn);
  } catch (error) {
    const stopped = controller.signal.aborted;
    if (!stopped && error.status !== 401) failure = error.message; // the monitor explains a 401
    if (turn.isEmpty) {
      $("prompt").value = draftWith(turn);
      attached.urls = [...turn.images, ...attached.urls];
      turn.element.remove();
    } else {
      turn.note(stopped ? "stopped" : "cut off");
      turns.push(turn);
    }
  }
  setRunning(null);
}

async function answer(turn, signal) {
  const build = requestBuilder(turn.prompt, turn.images);
  try {
    await receive(turn, build(), signal);
  } catch (error) {
    if (error.code !== "context_length_exceeded") throw error;
    const turnCount = turn.mode === "chat" ? shownTurns().length : 0;
    const { request, leftOut } = await fitContext(build, turnCount, monitor.key, signal);
    if (leftOut) turn.note(`the context is full, so the first ${2 * leftOut} messages were left out`);
    await receive(turn, request, signal);
  }
}

async function receive(turn, request, signal) {
  const { path, body } = (lastRequest = request);
  const figures = { logprobs: turn.mode === "chat" || 0, stream_options: { include_usage: true, continuous_usage_stats: true } };
  for await (const chunk of stream({ path, body: { ...body, ...figures } }, monitor.key, signal)) {
    following(() => turn.add(chunk, monitor.model?.max_model_len));
  }
}

/** A prompt that got no answer goes back in the box, ahead of anything typed since. */
function draftWith({ mode, prompt }) {
  const draft = $("prompt").value;
  if (mode !== "chat" && draft.startsWith(prompt)) return draft; // it never left
  return draft ? `${prompt}\n\n${draft}` : prompt;
}

async function copyCurl() {
  if (!settingsAreValid()) return;
  const draft = $("prompt").value;
  const needsKey = Boolean(monitor.key) || monitor.keyRefused;
  const command = asCurl(draft || attached.urls.length || !lastRequest ? requestBuilder(draft, attached.urls)() : lastRequest, needsKey);
  try {
    await navigator.clipboard.writeText(command);
    $("status").textContent = needsKey ? "Copied. It needs your API key in TAILRACE_API_KEY." : "Copied";
  } catch {
    prompt("Copy this command:", command.replaceAll("\\\n  ", "")); // plain HTTP has no clipboard
  }
}

/** Takes the files of a paste or a drop. */
async function attach(event, { files }) {
  if (!files.length) return;
  event.preventDefault();
  failure = mode() === "chat" ? await attached.add([...files]) : "Only a chat takes images.";
  showServer();
  $("prompt").focus();
}

// Display

/** Keeps the end in view, unless the reader has scrolled up. */
function following(change) {
  const view = $("transcript");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

function setRunning(value) {
  running = value;
  if ([$("send"), $("stop")].includes(document.activeElement)) $("prompt").focus();
  for (const id of ["send", "clear", "modes"]) $(id).disabled = Boolean(running);
  $("stop").disabled = !running;
  $("transcript").ariaBusy = Boolean(running); // a screen reader then reads the answer once, whole
  if (!keep()) failure ||= "The browser cannot store this conversation, so a reload will lose it.";
  showServer();
}

function showServer() {
  const { model, trouble, keyRefused } = monitor;
  const notice = trouble || failure;
  if ($("notice").textContent !== notice) following(() => ($("notice").textContent = notice));
  $("enter-key").hidden = !keyRefused;
  if (!model) return;
  if ($("model").textContent !== model.id) $("model").textContent = model.id;
  showModels(model);
  const chat = modeButton("chat");
  chat.disabled = !model.chats;
  chat.title = model.chats ? "" : "This model has no chat template. Start the server with --chat-template to give it one.";
  if (chat.disabled && chat.checked && !running) modeButton("completion").click();
}

/** A pick that the server has lost stays in the list, so that no other model answers for it. */
function showModels({ id, names }) {
  const listed = [...new Set([...names, pickedModel || id])];
  const select = $("models");
  if (JSON.stringify([...select.options].map(({ value }) => value)) !== JSON.stringify(listed)) {
    select.replaceChildren(...listed.map((name) => new Option(name, name)));
    select.value = pickedModel || id;
  }
  $("model").hidden = listed.length > 1;
  select.hidden = !$("model").hidden;
}

function showSettings(shown) {
  $("toggle-settings").ariaExpanded = shown;
}

function showMode() {
  $("prompt").placeholder = mode() === "chat" ? "Write a message" : "Write the start of a text";
  $("system-field").hidden = $("images").hidden = mode() !== "chat";
  $("transcript").replaceChildren(...shownTurns().map((turn) => turn.element));
  $("transcript").scrollTop = $("transcript").scrollHeight;
  lastRequest = null;
}

// Reloads

function keep() {
  const turn = running?.turn;
  const cutShort = turn && !turn.isEmpty ? [{ ...turn.toJSON(), notes: [...turn.notes, "cut off"] }] : [];
  return save({
    mode: mode(),
    model: pickedModel,
    draft: turn?.isEmpty ? draftWith(turn) : $("prompt").value,
    images: [...(turn?.isEmpty ? turn.images : []), ...attached.urls],
    settings: Object.fromEntries(keptFields.map((field) => [field.name, field[valueName(field)]])),
    turns: [...turns, ...cutShort],
  });
}

function restore({ mode = "chat", model = "", draft = "", images = [], settings = {}, turns: kept = [] }) {
  modeButton(mode).checked = true;
  pickedModel = model;
  $("prompt").value ||= draft;
  attached.urls = images;
  for (const field of keptFields) {
    if (field.name in settings) field[valueName(field)] = settings[field.name];
  }
  turns = kept.map((turn) => new Turn(turn));
  showMode();
}

// Events

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
$("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.controller.abort();
});
document.addEventListener("paste", (event) => {
  // Office programs copy a picture of the text beside the text itself.
  const { types } = event.clipboardData;
  if (!(types.includes("text/plain") && types.includes("text/html"))) attach(event, event.clipboardData);
});
document.addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
document.addEventListener("drop", (event) => attach(event, event.dataTransfer));
$("stop").addEventListener("click", () => running?.controller.abort());
$("clear").addEventListener("click", () => {
  turns = turns.filter((turn) => turn.mode !== mode());
  failure = "";
  showMode();
  showServer();
  $("prompt").focus();
});
$("modes").addEventListener("change", showMode);
$("models").addEventListener("change", ({ target }) => {
  pickedModel = target.selectedIndex ? target.value : "";
  lastRequest = null;
});
$("curl").addEventListener("click", copyCurl);
$("key").addEventListener("change", () => {
  monitor.key = $("key").value.trim();
  monitor.check();
});
$("enter-key").addEventListener("click", () => {
  showSettings(true);
  $("key").focus();
});
$("toggle-settings").addEventListener("click", () => showSettings($("toggle-settings").ariaExpanded !== "true"));
window.addEventListener("pagehide", keep);
document.addEventListener("visibilitychange", keep); // a phone discards a hidden tab without warning

inspectTokens($("transcript"), $("probability"));
restore(load());
monitor.check();
