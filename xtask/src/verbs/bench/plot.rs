//! Draws the cost of a sample against the depth of its stack.

use super::guest::Cost;
use super::plan::{Recorder, Workload, DEPTHS};
use crate::arch::Arch;

const WIDTH: f64 = 400.0;
const HEIGHT: f64 = 330.0;
/// The corner of the axes, and their lengths.
const ORIGIN: (f64, f64) = (60.0, 280.0);
const SIZE: (f64, f64) = (310.0, 240.0);
const GRID: f64 = 20_000.0;

type Line = (&'static str, &'static str, Recorder, fn(u32) -> Workload);
const LINES: [Line; 3] = [
    (
        "perf, frame pointers",
        "#666",
        Recorder::Fp,
        Workload::steady,
    ),
    (
        "sframe, steady stack",
        "#0072b2",
        Recorder::Sframe,
        Workload::steady,
    ),
    (
        "sframe, shifting stack",
        "#d55e00",
        Recorder::Sframe,
        Workload::shifting,
    ),
];

fn text(x: f64, y: f64, style: &str, text: &str) -> String {
    format!("<text x='{x:.0}' y='{y:.0}' {style}>{text}</text>\n")
}

/// Returns an SVG with a panel for each architecture.
pub fn svg(results: &[(Arch, &[Cost])]) -> String {
    let all = results.iter().flat_map(|(_, costs)| costs.iter());
    let all = all.filter(|cost| LINES.iter().any(|line| line.2 == cost.recorder));
    let top = (all.fold(1.0, |top, cost| cost.in_loop.max(top)) / GRID).ceil() * GRID;
    let panel = |(index, (arch, costs)): (usize, &(Arch, &[Cost]))| {
        let (shift, panel) = (index as f64 * WIDTH, panel(*arch, costs, top));
        format!("<g transform='translate({shift})'>\n{panel}</g>\n")
    };
    let panels: String = results.iter().enumerate().map(panel).collect();
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{}' height='{HEIGHT}' \
         font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{panels}</svg>\n",
        WIDTH * results.len() as f64
    )
}

fn panel(arch: Arch, costs: &[Cost], top: f64) -> String {
    let deepest = f64::from(DEPTHS[DEPTHS.len() - 1]);
    let x = |depth: u32| ORIGIN.0 + f64::from(depth) / deepest * SIZE.0;
    let y = |cost: f64| ORIGIN.1 - cost / top * SIZE.1;
    let (middle, centred) = (ORIGIN.0 + SIZE.0 / 2.0, "text-anchor='middle'");
    let title = format!("{arch}: instructions for a sample");
    let mut out = text(middle, 22.0, centred, &title);
    out += &text(middle, ORIGIN.1 + 36.0, centred, "functions on the stack");
    for depth in DEPTHS {
        out += &text(x(depth), ORIGIN.1 + 16.0, centred, &depth.to_string());
    }
    for step in 0..=(top / GRID) as u32 {
        let (cost, left) = (f64::from(step) * GRID, ORIGIN.0);
        out += &format!(
            "<path d='M{left} {:.0}h{}' stroke='#ddd'/>\n",
            y(cost),
            SIZE.0
        );
        out += &text(
            left - 6.0,
            y(cost) + 4.0,
            "text-anchor='end'",
            &cost.to_string(),
        );
    }
    for (row, (name, colour, recorder, workload)) in (0..).zip(LINES) {
        let point = |depth| {
            let case = (recorder, workload(depth), 1);
            let cost = (costs.iter()).find(|it| (it.recorder, it.workload, it.cpus) == case)?;
            Some(format!("{:.1},{:.1}", x(depth), y(cost.in_loop)))
        };
        let points: Vec<_> = DEPTHS.into_iter().filter_map(point).collect();
        out += &format!(
            "<polyline points='{}' fill='none' stroke='{colour}' stroke-width='2'/>\n",
            points.join(" ")
        );
        let place = ORIGIN.1 - SIZE.1 + 16.0 * f64::from(row + 1);
        out += &text(ORIGIN.0 + 8.0, place, &format!("fill='{colour}'"), name);
    }
    out
}
