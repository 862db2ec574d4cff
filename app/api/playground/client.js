// Calls the server. Paths are relative, so the page also works behind a proxy's prefix.

export class ApiError extends Error {
  constructor(message, status, code) {
    super(message);
    Object.assign(this, { status, code });
  }
}

export class ConnectionError extends Error {
  message = "The connection to the server was lost.";
}

const lost = () => Promise.reject(new ConnectionError());

/** JSON.stringify refuses a BigInt, and a Number would round a seed above 2^53. */
function toJson({ seed, ...rest }) {
  const json = JSON.stringify(rest);
  return seed === undefined ? json : `${json.slice(0, -1)},"seed":${seed}}`;
}

async function call({ path, body }, key, signal) {
  if (/[^!-~]/.test(key)) throw new ApiError("No key has such characters.", 401);
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  if (body) headers["Content-Type"] = "application/json";
  const post = body && { method: "POST", body: toJson(body) };
  const response = await fetch(path, { ...post, headers, signal, cache: "no-store" }).catch(lost);
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  if (!error && response.status >= 502) return lost(); // a proxy's own page
  throw new ApiError(error?.message ?? `The server answered ${response.status}.`, response.status, error?.code);
}

export async function fetchJson(request, key, signal) {
  return (await call(request, key, signal)).json().catch(lost);
}

/** Yields the chunks of a server-sent event stream. */
export async function* stream(request, key, signal) {
  const reader = (await call(request, key, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(lost);
    if (done) throw new ConnectionError();
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield chunk;
    }
  }
}

/** The key stays out of the clipboard: the command reads it from the environment, or asks for it. */
export function asCurl({ path, body }, needsKey) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl -N ${quoted(new URL(path, location.href).href)}`,
    "-H 'Content-Type: application/json'",
    ...(needsKey ? ['-H "Authorization: Bearer ${TAILRACE_API_KEY:?set it to your API key}"'] : []),
    `-d ${quoted(toJson(body))}`,
  ].join(" \\\n  ");
}
