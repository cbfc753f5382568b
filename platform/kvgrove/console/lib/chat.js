// One turn of a chat, sent with a tenant's key.

import { ApiError, send, url } from "./api.js";

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done;) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
  throw new ApiError("The reply was cut short.");
}

/** `onDelta` hears the reply as it comes. Resolves to the request's record. */
export async function chat(key, fields, onDelta, signal) {
  const get = async (path) => (await send("GET", path, { key, signal })).json();
  const model = (await get("/v1/models")).data[0].id;
  const body = { model, stream: true, ...fields };
  const response = await send("POST", "/v1/chat/completions", { key, body, signal });
  for await (const event of events(response)) {
    if (event.error) throw new ApiError(event.error.message);
    onDelta(event.choices[0]?.delta ?? {});
  }
  return get(url`/v1/requests/${response.headers.get("x-request-id")}`);
}
