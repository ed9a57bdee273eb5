// One job: where it stands, and all that has happened to it.

import * as acting from "./actions.js";
import * as api from "./api.js";
import { h } from "./dom.js";
import * as output from "./output.js";
import { TIERS, card, counted, duration, empty, expectedStart, facts, jobLink, link, moment, number, pill, sum, swatch, table } from "./parts.js";
import { arrayText } from "./queue.js";

export const title = "Job";

const NODES_SHOWN = 12;
const MEMBERS_SHOWN = 100;
const PATIENCE_MS = 100;

let asked = {};

export function forget() {
  asked = {};
  acting.forget();
  output.forget();
}

export async function load({ id = "", after }) {
  try {
    const path = `jobs/${encodeURIComponent(id)}`;
    const told = await api.get(`${path}/story`, { estimates: "false" });
    const members = told.job.counts && (await api.get("jobs", { array: told.job.id, all: true, after: /^\d+$/.test(after) && after, limit: MEMBERS_SHOWN }));
    return { ...told, members, asked: await explanation(path, told.job) };
  } catch (error) {
    if (error.status === 404) return null;
    throw error;
  }
}

// Behind a long queue this may take seconds, so the page is shown without it meanwhile.
async function explanation(path, job) {
  const key = `${path} ${job.state} ${job.runs} ${job.counts?.queued}`;
  if (asked.key !== key) asked = { key, why: { ahead: 0, first_ahead: [], notes: [], advice: [] } };
  const mine = asked;
  mine.answer ??= api.get(`${path}/why`).then((why) => (mine.why = why), () => null).then(() => {
    mine.answer = null;
    mine.render?.();
  });
  await Promise.race([mine.answer, new Promise((done) => setTimeout(done, PATIENCE_MS))]);
  return mine;
}

export function view({ status: { now }, query, data, go, render, refresh }) {
  if (!data) {
    const queue = h("a", { href: link("queue") }, "queue");
    return h(".card", empty(`There is no job ${query.id ?? ""}`, "It may have been forgotten by now. Jobs are listed in the ", queue, "."));
  }
  const { job, asked: { why }, story, runs, members } = data;
  data.asked.render = render;
  const { buttons, below } = acting.actions(job, { render, refresh });
  const lost = sum(runs, (run) => run.lost_gpu_seconds);
  const details = facts({
    Team: h("a", { href: link("queue", { team: job.team }) }, job.team),
    User: job.user,
    [members ? "Size of each" : "Size"]: `${counted(job.gpus, "GPU")} in ${counted(job.pods, "pod")}`,
    Class: job.gpu_class || job.classes.join(", ") || "any",
    Priority: `${job.priority}${job.interruptible ? ", interruptible" : ""}`,
    "Time limit": job.time_limit && duration(job.time_limit),
    Booking: job.booking && h("a", { href: link("timeline") }, job.booking),
    Submitted: moment(job.submitted, now),
    Waited: !members && duration(job.waited),
    "Work lost": lost > 0 && !members && `${number(lost / 3600)} GPU-hours`,
    "Exit status": !members && job.facts.exit_status,
    Labels: Object.entries(job.labels).map((pair) => pair.join("=")).join(", "),
    Command: job.command && h("code", job.command.join(" ")),
  });
  const line = ({ time, event, text }, i) =>
    h("li", { class: `is-${event}` }, h("time.soft", moment(time, now)), h("b", event),
      text === story[i - 1]?.text ? h("span.soft", "For the same reason.") : h("span", text));
  return [
    h("section.card.hero",
      h("header", h("h2", job.name || job.id), h("span.soft", job.name && job.name !== job.id && job.id), pill(job.state), job.tier && !job.ended && !members && pill(job.tier),
        buttons),
      below,
      h("p.lead", members ? `An ${arrayText(job)}.` : job.reason.text),
      standing(job, why, now),
      !job.counts && timeline(job, runs, now)),
    h(".split.loose", members ? memberCard(members, query, go) : card("Story", null, h("ol.story", story.map(line))), card("Details", null, details)),
    !members && runs.length > 0 && [card("Runs", null, runTable(runs, now)), output.outputCard(job, render)],
  ];
}

function memberCard({ jobs, next }, query, go) {
  const row = (job) => [job.id, jobLink(job.id), pill(job.state), h(".reason", job.reason.text)];
  const paging = (query.after || next) && h(
    "footer.tools",
    h("button", { disabled: !query.after, onclick: () => go({ after: "" }) }, "First page"),
    h("button", { disabled: !next, onclick: () => go({ after: next }) }, "Next page"),
  );
  return card("Its jobs", null, table(["Job", "State", "Why"], jobs.map(row)), paging);
}

function standing(job, why, now) {
  const { estimate } = why;
  const [likely, range] = estimate?.latest > now + 1 ? expectedStart(estimate, now) : [];
  const ahead = why.first_ahead.map((id, i) => [i ? ", " : ", first ", jobLink(id)]);
  const lines = [
    job.counts?.queued > 0 && why.reason && ["The next to start is ", jobLink(why.id), `. ${why.reason.text}`],
    likely && ["Expected to start ", h("b", likely), range && ` (${range})`, "."],
    why.ahead > 0 && [`Ahead of it: ${counted(why.ahead, "job")}`, ahead, "."],
    job.stop_at && `It will be stopped in ${duration(job.stop_at - now)}.`,
    ...why.notes,
    ...why.advice,
  ];
  return h("ul.notes", lines.filter(Boolean).map((text) => h("li", text)));
}

function timeline(job, runs, now) {
  const end = job.ended ?? now;
  const share = (seconds) => `${(100 * seconds) / (end - job.submitted || 1)}%`;
  const span = (run) => {
    const place = `left: ${share(run.started - job.submitted)}; width: ${share((run.ended ?? end) - run.started)}`;
    return h("span", { title: `Run ${run.run}`, style: `${place}; background: var(--${run.tier ?? "guaranteed"})` });
  };
  const tiers = TIERS.filter((tier) => runs.some((run) => run.tier === tier));
  return [
    h(".timeline", { role: "img", "aria-label": `${counted(runs.length, "run")} in ${duration(end - job.submitted)}` }, runs.map(span)),
    h("ul.legend",
      h("li", swatch("var(--free)"), "waiting"),
      tiers.map((tier) => h("li", swatch(`var(--${tier})`), `running, ${tier}`)),
      h("li.last", `${duration(end - job.submitted)} from submission`)),
  ];
}

function runTable(runs, now) {
  const row = (run) => {
    const nodes = [...new Set(run.nodes)];
    const rest = nodes.length - NODES_SHOWN;
    return [
      run.run,
      run.run,
      moment(run.started, now),
      duration((run.ended ?? now) - run.started),
      run.tier && pill(run.tier),
      run.outcome === "queued" ? "queued again" : (run.outcome ?? "running"),
      h(".reason", nodes.slice(0, NODES_SHOWN).join(", "), rest > 0 && ` and ${number(rest)} more`),
    ];
  };
  return table(["Run", "Started", "Length#", "Tier at start", "Outcome", "Nodes"], runs.map(row));
}
