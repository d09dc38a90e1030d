// Talking to the API server. The token is in no cookie, so no other site can have it sent.

const TOKEN = "xce-token";

/** The signed-in user. The object fires "refused" when the server no longer accepts the token. */
export const session = Object.assign(new EventTarget(), {
  claims: null,
  hasToken: () => localStorage.getItem(TOKEN) !== null,
  begin: (token) => localStorage.setItem(TOKEN, token.replace(/[^\w-]/g, "")),
  end: () => localStorage.removeItem(TOKEN),
  owns: (job) => session.claims.admin || session.claims.user === job.user,
});

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export function refused(message) {
  session.dispatchEvent(new CustomEvent("refused", { detail: message }));
}

/** Builds a query string, leaving out the values that are empty or false. */
export function queryOf(values) {
  return new URLSearchParams(Object.entries(values).filter(([, value]) => value || value === 0)).toString();
}

export async function request(path, { method = "GET", query = {}, body, signal } = {}) {
  const headers = { Authorization: `Bearer ${localStorage.getItem(TOKEN)}` };
  if (body) headers["Content-Type"] = "application/json";
  const address = `v1/${path}?${queryOf(query)}`;
  const response = await fetch(address, { method, headers, signal, body: body && JSON.stringify(body) });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({ error: response.statusText }));
  if (response.status === 401) refused(error);
  throw new ApiError(response.status, error);
}

export async function get(path, query, signal) {
  return (await request(path, { query, signal })).json();
}

/** The rows of one page of jobs, and the cursor of the next, if there is one. */
export async function jobPage(query, signal) {
  const response = await request("jobs", { query, signal });
  const next = response.headers.get("Link")?.match(/after=([\d_]+)>/)?.[1];
  return { rows: await response.json(), next };
}

export async function* chunks(response) {
  const reader = response.body.getReader();
  for (let read = await reader.read(); !read.done; read = await reader.read()) yield read.value;
}

/** Server-sent events as `[name, data]`. EventSource would not do, as it cannot send a token. */
export async function* events(path, signal) {
  const decoder = new TextDecoder();
  let rest = "";
  for await (const chunk of chunks(await request(path, { signal }))) {
    const blocks = (rest + decoder.decode(chunk, { stream: true })).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      const [name, data] = block.split("\n").map((line) => line.slice(line.indexOf(": ") + 2));
      if (data) yield [name, JSON.parse(data)];
    }
  }
}

export const pause = (milliseconds) => new Promise((resume) => setTimeout(resume, milliseconds));
