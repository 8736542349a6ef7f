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

async function show() {
  const name = chosen();
  for (const link of links) link.classList.toggle("current", link.dataset.id === name);
  try {
    // Either way the HTML is our own template's, with every value escaped.
    const html = document.getElementById(`of-${name}`)?.innerHTML ?? (await request(`candidates/${name}`));
    if (name === chosen()) panel.innerHTML = html;
  } catch (error) {
    panel.textContent = `Cannot load ${name}: ${error.message}`;
  }
}

panel.addEventListener("click", async ({ target }) => {
  const form = target.matches("button") && target.closest(".decision");
  if (!form) return;
  const decision = { ...form.dataset, approved: target.value === "approve", note: form.querySelector("input").value };
  try {
    await request("decisions", { method: "POST", body: JSON.stringify(decision) });
    location.reload();
  } catch (error) {
    form.querySelector("[role=alert]").textContent = `Not saved: ${error.message}`;
  }
});

addEventListener("keydown", (event) => {
  const step = { j: 1, k: -1 }[event.key];
  if (!step || event.target.matches("input") || event.ctrlKey || event.metaKey) return;
  const next = links[links.findIndex((link) => link.dataset.id === chosen()) + step];
  next?.click();
  next?.focus({ preventScroll: true });
});
addEventListener("hashchange", show);
show();

const chart = document.getElementById("chart");
if (chart) {
  const { data, layout } = JSON.parse(chart.dataset.figure);
  Plotly.newPlot(chart, data, layout, { displayModeBar: false, responsive: true });
  chart.on("plotly_click", ({ points }) => (location.hash = points[0].customdata));
}
