// The tab of episodes. It reads one step's file at a time, and only until it has a page of groups.

const PAGE = 12, FOLLOWED_PAGE = 40;
let search = 0;

function matcher({ source, stop, least, most, text, task }) {
  const wanted = text?.toLowerCase();
  const holds = (value) =>
    typeof value === "string" ? value.toLowerCase().includes(wanted) : Object.values(value ?? {}).some(holds);
  const words = (each) => [each.error, each.messages.map((m) => [m.reasoning_content, m.tool_calls?.map((c) => c.function), Array.isArray(m.content) ? m.content.map((part) => part.text) : m.content])];
  return (each) =>
    (task == null || String(each.task) === task) &&
    (source == null || (each.source ?? "default") === source) &&
    (stop == null || (stop === "failed" ? each.error != null : each.stop_reason === stop)) &&
    (least == null || (each.reward != null && each.reward >= +least)) &&
    (most == null || (each.reward != null && each.reward <= +most)) &&
    (!wanted || holds(words(each)));
}

function field(name, label, attributes) {
  const onchange = (event) => choose({ [name]: event.target.value });
  return h(`label.${name}`, h("span", label), h("input", { name, value: chosen()[name], onchange, ...attributes }));
}

function filters(run, kind, steps) {
  const anew = { step: "", task: "" };
  return h(
    "div.filters",
    runs.length > 1 && select("run", "Run", runs.map((each, at) => [at, each.name]), "0", { step: "" }),
    select("kind", "From", [["train", "Training"], ["val", "Validation"]], kind, anew),
    select("step", "Step", [["", "All"], ...steps.toReversed().map((step) => [step, String(step)])]),
    field("source", "Source", { list: "sources", placeholder: "Any" }),
    h("datalist", { id: "sources" }, sourcesOf(run).map((value) => h("option", { value }))),
    field("least", "Reward from", { type: "number", step: "any" }),
    field("most", "to", { type: "number", step: "any" }),
    select("stop", "Ending", [["", "Any"], ["stop", "Stopped"], ["length", "Cut off"], ["turns", "Out of turns"], ["failed", "An error"]]),
    field("text", "Text", { type: "search", placeholder: "In any message" }),
    select("view", "Show", [["", "Conversation"], ["tokens", "Tokens"]]),
  );
}

function tokenLegend() {
  const sample = (kind, doubt, text) => h(`span.token.${kind}`, { "--doubt": doubt }, text);
  return h(
    "p.legend.tokens",
    h("span", "Probability ", [[0, "1"], [0.5, "0.5"], [0.9, "0.1"]].map(([doubt, text]) => sample("untrained", doubt, ` ${text} `))),
    sample("trained", 0, "trained on"), sample("untrained", 0, "sampled, not trained on"), h("span.given", "given to the model"),
  );
}

function episodesTab() {
  const choices = chosen(), runIndex = runs[+choices.run] ? +choices.run : 0, run = runs[runIndex];
  const kind = choices.kind === "val" || (!choices.kind && !run.files.train.length) ? "val" : "train";
  const isFollowed = choices.task != null, matches = matcher(choices), mine = ++search;
  const steps = run.files[kind].filter((step) => choices.step == null || step === +choices.step);
  const unread = isFollowed ? [...steps] : steps.toReversed(), found = [];
  const list = h(`div.groups.${isFollowed ? "followed" : ""}`), status = h("p.status.quiet", { role: "status" }), curve = h("div.charts");
  const more = h("button", { onclick: () => fill(), hidden: "" }, "Show more");
  const history = { label: "reward", colour: colour(runIndex), steps: [], values: [] };
  const names = [...new Set(sourcesOf(run))];

  async function read(step) {
    const episodes = await ask(`${runIndex}/${kind}/${step}`);
    for (const group of Map.groupBy(episodes, (each) => each.group).values()) {
      if (group.some(matches)) found.push({ runIndex, kind, step, episodes: group });
      const source = group[0].source;
      if (source != null && !names.includes(source)) document.getElementById("sources")?.append(h("option", { value: names[names.push(source) - 1] }));
    }
    const scores = episodes.filter(matches).map((each) => each.reward).filter((reward) => reward != null);
    if (scores.length) history.steps.push(step), history.values.push(mean(scores));
  }

  async function fill() {
    more.hidden = true;
    try {
      for (let room = isFollowed ? FOLLOWED_PAGE : PAGE; room && mine === search && (found.length || unread.length); ) {
        if (found.length) list.append(groupView(found.shift(), matches)), room--;
        else (status.textContent = `Reading step ${unread[0]}…`), await read(unread.shift());
      }
    } catch (error) {
      complain(error.message);
    }
    if (isFollowed && history.steps.length > 1) curve.replaceChildren(chart(`Prompt ${choices.task}`, [history], { note: "its reward, step by step" }));
    more.hidden = !found.length && !unread.length;
    const none = run.files[kind].length ? "No episode matches." : `This run has no ${kind === "val" ? "validation" : "training"} episodes.`;
    status.textContent = list.children.length ? `${counted(list.children.length, "group")}${more.hidden ? "" : " so far"}` : none;
  }
  fill();
  return [
    filters(run, kind, run.files[kind]),
    run.files[kind].length > 0 && h("button.newer", { id: "newer", hidden: "", onclick: () => render() }, "The run has moved on. Show its new steps"),
    DATA.partial && h("p.quiet", "This file has a sample of the episodes. rollick view without --out shows them all."),
    isFollowed && h("p", `Following prompt ${shown(choices.task)}, oldest step first. `, h("a", { href: address({ ...choices, task: "" }) }, "Show all prompts")),
    choices.view === "tokens" && tokenLegend(),
    curve, list, status, more,
  ];
}
