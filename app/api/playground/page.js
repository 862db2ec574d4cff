// Joins the page's controls to the server.

import { ApiError, asCurl, describeModel, stream } from "./client.js";
import { Answer, element } from "./tokens.js";

const $ = (id) => document.getElementById(id);
const chatting = () => $("modes").querySelector(":checked").value === "chat";
const key = () => $("key").value.trim();

// Each mode keeps its own transcript while the other is shown.
let otherTranscript = [];
let history = [];
let lastRequest = null;
let running = null;

function buildRequest(text) {
  const body = { stream: true };
  for (const input of $("numbers").querySelectorAll("input")) {
    if (input.value) body[input.name] = input.valueAsNumber;
  }
  const stop = $("stops").value.split("\n").filter(Boolean);
  if (stop.length) body.stop = stop.map((line) => line.replaceAll("\\n", "\n"));
  if (!chatting()) return { path: "v1/completions", body: { prompt: text, ...body } };
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  const messages = [...system, ...history, { role: "user", content: text }];
  return { path: "v1/chat/completions", body: { messages, ...body } };
}

async function send() {
  const text = $("prompt").value;
  if (running || !text.trim()) return;
  if (!$("settings").checkValidity()) {
    showSettings(true);
    $("settings").reportValidity();
    return;
  }
  const chat = chatting();
  const { path, body } = (lastRequest = buildRequest(text));
  const figures = { logprobs: chat || 0, stream_options: { include_usage: true, continuous_usage_stats: true } };
  const answer = new Answer(chat ? undefined : text);
  const turns = chat ? [element("div", "turn user", text), answer.element] : [answer.element];
  $("transcript").append(...turns);
  answer.element.scrollIntoView({ block: "end" });
  if (chat) $("prompt").value = "";
  setRunning(new AbortController());
  try {
    for await (const chunk of stream({ path, body: { ...body, ...figures } }, key(), running.signal)) {
      following(() => answer.add(chunk));
    }
  } catch (error) {
    if (running.signal.aborted) {
      answer.note("stopped");
    } else {
      report(error);
      answer.note("failed");
      if (!answer.content) {
        for (const turn of turns) turn.remove();
        $("prompt").value ||= text;
        return;
      }
    }
  } finally {
    setRunning(null);
  }
  if (chat) history.push(body.messages.at(-1), { role: "assistant", content: answer.content });
}

/** Keeps the end in view, unless the reader has scrolled up. */
function following(change) {
  const view = $("transcript");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  if (running) $("notice").textContent = $("status").textContent = "";
  if ([$("send"), $("stop")].includes(document.activeElement)) $("prompt").focus();
  for (const id of ["send", "clear", "modes"]) $(id).disabled = Boolean(running);
  $("stop").disabled = !running;
  $("transcript").ariaBusy = Boolean(running); // a screen reader then reads the answer once, whole
}

function report(error) {
  if (error.status === 401) {
    $("notice").textContent = key() ? "The server refused this API key." : "This server needs an API key.";
    showSettings(true);
    $("key").focus();
  } else {
    $("notice").textContent = error instanceof ApiError ? error.message : `The request failed: ${error.message}`;
  }
}

function showSettings(shown) {
  $("toggle-settings").ariaExpanded = shown;
}

function showMode() {
  $("prompt").placeholder = chatting() ? "Write a message" : "Write the start of a text";
  $("system-field").hidden = !chatting();
}

async function showModel() {
  try {
    const { name, chats } = await describeModel(key());
    $("model").textContent = name;
    $("notice").textContent = "";
    if (!chats) $("modes").querySelector("[value=completion]").click();
  } catch (error) {
    report(error);
  }
}

async function copyCurl() {
  const draft = $("prompt").value;
  const command = asCurl(draft || !lastRequest ? buildRequest(draft) : lastRequest, Boolean(key()));
  try {
    await navigator.clipboard.writeText(command);
    $("status").textContent = "Copied";
  } catch {
    prompt("Copy this command:", command.replaceAll("\\\n  ", "")); // plain HTTP has no clipboard
  }
}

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
  if (event.key === "Escape") running?.abort();
});
$("stop").addEventListener("click", () => running?.abort());
$("clear").addEventListener("click", () => {
  if (chatting()) history = [];
  lastRequest = null;
  $("transcript").replaceChildren();
  $("prompt").focus();
});
$("modes").addEventListener("change", () => {
  const shown = [...$("transcript").children];
  $("transcript").replaceChildren(...otherTranscript);
  [otherTranscript, lastRequest] = [shown, null];
  showMode();
});
$("curl").addEventListener("click", copyCurl);
$("key").addEventListener("change", showModel);
$("toggle-settings").addEventListener("click", () => showSettings($("toggle-settings").ariaExpanded !== "true"));

showMode();
showModel();
