"use strict";
const panel = document.getElementById("candidate");
const links = [...document.querySelectorAll("nav a")];
const chosen = () => links.find((link) => link.hash === location.hash)?.dataset.id ?? document.body.dataset.first;

async function request(path, options) {
  const response = await fetch(path, options);
  const text = await response.text();
  if (!response.ok) throw new Error(text);
  return text;
}

// A note outlives a look at another candidate, and the reload that follows a decision.
const noteKey = (form) => `note on ${form.dataset.content}`;
let asked = 0;

async function show() {
  const name = chosen(), turn = ++asked;
  for (const link of links) link.classList.toggle("current", link.dataset.id === name);
  panel.inert = true; // until it has loaded, its buttons are another candidate's
  try {
    // Either way the HTML is our own template's, with every value escaped.
    const html = document.getElementById(`of-${name}`)?.innerHTML ?? (await request(`candidates/${name}`));
    if (turn !== asked) return;
    panel.innerHTML = html;
    const note = panel.querySelector(".decision input");
    if (note) note.value = sessionStorage.getItem(noteKey(note.parentElement)) ?? "";
  } catch (error) {
    if (turn !== asked) return;
    panel.textContent = `Cannot load ${name}: ${error.message}`;
  }
  panel.inert = false;
}

function moved() {
  for (const button of panel.querySelectorAll("button")) button.disabled = true;
  links.find((link) => link.dataset.id === chosen())?.scrollIntoView({ block: "nearest" });
  show();
}

panel.addEventListener("input", ({ target }) => sessionStorage.setItem(noteKey(target.parentElement), target.value));

panel.addEventListener("click", async ({ target, detail }) => {
  const form = target.matches("button") && target.closest(".decision");
  if (!form || detail > 1 || form.dataset.candidate !== chosen()) return;
  const buttons = [...form.querySelectorAll("button:enabled")];
  for (const button of buttons) button.disabled = true;
  const decision = { ...form.dataset, approved: target.value === "approve", note: form.querySelector("input").value };
  try {
    await request("decisions", { method: "POST", body: JSON.stringify(decision) });
    sessionStorage.removeItem(noteKey(form));
    location.reload();
  } catch (error) {
    form.querySelector("[role=alert]").textContent = `Not saved: ${error.message}`;
    for (const button of buttons) button.disabled = false;
  }
});

addEventListener("keydown", (event) => {
  const step = { j: 1, k: -1 }[event.key];
  if (!step || event.target.matches("input") || event.ctrlKey || event.metaKey) return;
  const next = links[links.findIndex((link) => link.dataset.id === chosen()) + step];
  next?.click();
  next?.focus({ preventScroll: true });
});
addEventListener("hashchange", moved);
document.querySelector("nav").scrollTop = links.find((link) => link.dataset.id === chosen()).offsetTop - 120;
show();

const chart = document.getElementById("chart");
if (chart) {
  const { data, layout } = JSON.parse(chart.dataset.figure);
  Plotly.newPlot(chart, data, layout, { displayModeBar: false, responsive: true });
  chart.on("plotly_click", ({ points }) => (location.hash = points[0].customdata));
}
