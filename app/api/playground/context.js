// Makes a request fit the model's context.

import { ApiError, fetchJson } from "./client.js";

const USUAL_ANSWER_TOKENS = 256;

/**
 * Leaves out the fewest early turns that make room for the answer, and lowers max_tokens to that room.
 * `build(n)` gives the request without the first n of `turnCount` earlier turns.
 */
export async function fitContext(build, turnCount, key, signal) {
  const measure = async (leftOut) => {
    const { messages, prompt } = build(leftOut).body;
    const { count, max_model_len } = await fetchJson({ path: "tokenize", body: { messages, prompt } }, key, signal);
    return { count, limit: max_model_len, room: max_model_len - count };
  };
  const { count, limit, room: mostRoom } = await measure(turnCount);
  if (mostRoom < 1) {
    throw new ApiError(`This prompt alone has ${count} tokens, and the model's context holds ${limit}. Shorten it.`);
  }
  const asked = build(turnCount).body.max_tokens;
  const wanted = Math.min(asked ?? USUAL_ANSWER_TOKENS, limit / 2);
  let [fewest, leftOut, room] = [0, turnCount, mostRoom];
  while (fewest < leftOut) {
    const middle = (fewest + leftOut) >> 1;
    const found = (await measure(middle)).room;
    if (found >= wanted) [leftOut, room] = [middle, found];
    else fewest = middle + 1;
  }
  const request = build(leftOut);
  if (asked) request.body.max_tokens = Math.min(asked, room);
  return { request, leftOut };
}
