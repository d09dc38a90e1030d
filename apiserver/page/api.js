// Talking to the API server. The token is in no cookie, so no other site can have it sent.

const TOKEN = "xce-token";

/**
 * The signed-in user. A tab sends only the token whose claims it shows. The stored token is for the
 * other tabs, which follow it. The object fires "refused" when the server no longer accepts the token.
 */
export const session = Object.assign(new EventTarget(), {
  token: null,
  claims: null,
  stored: () => localStorage.getItem(TOKEN),
  begin(token, claims) {
    Object.assign(session, { token, claims });
    localStorage.setItem(TOKEN, token);
  },
  /** Forgets a token, but not a newer one that another tab has stored. */
  end(token) {
    if (session.stored() === token) localStorage.removeItem(TOKEN);
    Object.assign(session, { token: null, claims: null });
  },
  owns: (job) => session.claims.admin || session.claims.user === job.user,
});

/** A refusal, or with the status 0 a request that got no answer. `field` is the input at fault. */
export class ApiError extends Error {
  constructor(status, message, field) {
    super(message);
    Object.assign(this, { status, field });
  }

  /** Whether the server has judged the request, so that repeating it would change nothing. */
  get isFinal() {
    return this.status >= 400 && this.status < 500;
  }
}

export function refused(message) {
  session.dispatchEvent(new CustomEvent("refused", { detail: message }));
}

/** Builds a query string, leaving out the values that are empty or false. */
export function queryOf(values) {
  return new URLSearchParams(Object.entries(values).filter(([, value]) => value || value === 0)).toString();
}

export async function request(path, { method = "GET", query = {}, body, signal, key, token = session.token } = {}) {
  const headers = { Authorization: `Bearer ${token}` };
  if (body) headers["Content-Type"] = "application/json";
  if (key) headers["Idempotency-Key"] = key;
  const sent = fetch(`v1/${path}?${queryOf(query)}`, { method, headers, signal, body: body && JSON.stringify(body) });
  const response = await sent.catch(() => {
    throw new ApiError(0, "the API server does not answer");
  });
  if (response.ok) return response;
  const { error, field } = await response.json().catch(() => ({ error: `the server answers with status ${response.status}` }));
  if (response.status === 401 && token === session.token) refused(error);
  throw new ApiError(response.status, error, field);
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

/** The job options as the server describes them: `{name, help, isFlag, isList}`. */
export async function jobOptions(signal) {
  const document = await (await fetch("openapi.json", { signal })).json();
  const { properties } = document.paths["/v1/jobs"].post.requestBody.content["application/json"].schema;
  const described = Object.entries(properties).filter(([name]) => !["command", "script", "key"].includes(name));
  return described.map(([name, { description, anyOf: [type] }]) => ({ name, help: description, isFlag: type.type === "boolean", isList: "anyOf" in type }));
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
