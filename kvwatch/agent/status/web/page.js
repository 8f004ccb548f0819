// The agent draws the page. This keeps it fresh, and works the switch.

const EVERY_MS = 2000;
const PATIENCE_MS = 5000;
const EFFECTS = {
  disable: "Its running requests end, and every node refuses new ones until a person enables it.",
  enable: "The preflight checks and a canary round run first, which can take minutes.",
};
// Relative, so a proxy may put the agent under a path, and without any password in the address.
const base = location.origin + location.pathname;
const [stale, question, effect, force, answer, send] =
  ["stale", "question", "effect", "force", "answer", "send"].map((id) => document.getElementById(id));
const dialog = document.querySelector("dialog");
const form = dialog.querySelector("form");
let heard = new Date();
let asked = null;

async function refresh() {
  try {
    const response = await fetch(base, { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (!response.ok) throw new Error(`HTTP ${response.status}`);
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!fresh.getElementById("verdict")) throw new Error("something else answers");
    // An unchanged part keeps its focus and its selected text.
    for (const part of [...fresh.querySelector("main").children]) {
      const shown = document.getElementById(part.id);
      if (shown && !shown.isEqualNode(part)) shown.replaceWith(part);
    }
    document.title = fresh.title;
    heard = new Date();
    stale.hidden = true;
  } catch (error) {
    const since = heard.toISOString().slice(11, 19);
    stale.textContent = `No answer from the agent since ${since}Z (${error.message}). This page is old.`;
    stale.hidden = false;
    document.title = "No answer · kvwatch";
  }
}

async function keepFresh() {
  await refresh();
  setTimeout(keepFresh, EVERY_MS);
}

function say(text, tone) {
  answer.textContent = text;
  answer.className = tone ? `text ${tone}` : "";
}

function ask({ change, model, seen }) {
  // An enable clears only the disables that were shown when its dialog was opened.
  asked = { change, model, seen };
  form.reset();
  send.textContent = change === "disable" ? "Disable" : "Enable";
  send.className = change === "disable" ? "danger" : "";
  send.disabled = false;
  question.textContent = `${send.textContent} ${model}?`;
  effect.textContent = EFFECTS[change];
  force.hidden = change !== "enable";
  say("");
  dialog.showModal();
}

// Returns what the person should know, and its tone. Nothing means that all went well.
async function post({ change, model, seen }, { reason, token, force }) {
  if (!/^[ -~]+$/.test(token.value.trim())) return ["A token is one line of ASCII.", "bad"];
  const body = { reason: reason.value, by: "the status page" };
  if (change === "enable") Object.assign(body, { force: force.checked, seen });
  try {
    const response = await fetch(new URL(`v1/models/${encodeURIComponent(model)}/${change}`, base), {
      method: "POST",
      headers: { Authorization: `Bearer ${token.value.trim()}`, "Content-Type": "application/json" },
      body: JSON.stringify(body),
    });
    const said = await response.json();
    if (!response.ok) return [`Refused: ${said.detail}`, "bad"];
    const keptOut = Object.entries(said.kept_out ?? {}).map(([name, why]) => `${name} stays out: ${why}`);
    const notes = [...keptOut, ...(said.warnings ?? [])];
    if (said.published === false) notes.push("The other nodes have not been told yet.");
    return notes.length ? [["Done.", ...notes].join("\n"), "warn"] : [];
  } catch {
    return ["No proper answer came. Look at the model's state before you try again.", "bad"];
  }
}

document.querySelector("main").addEventListener("click", ({ target }) => {
  if (target.dataset.change) ask(target.dataset);
});
document.getElementById("close").addEventListener("click", () => dialog.close());
dialog.addEventListener("close", () => dialog.open || form.reset());
form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const mine = asked;
  send.disabled = true;
  say("Working…");
  const [text, tone] = await post(mine, form.elements);
  // During a slow enable, the dialog may have been opened for a disable.
  if (asked === mine) {
    send.disabled = false;
    if (text) say(text, tone);
    else dialog.close();
  }
  await refresh();
});
setTimeout(keepFresh, EVERY_MS);
