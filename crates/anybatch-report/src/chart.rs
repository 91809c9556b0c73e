//! Line charts, as SVG.

use maud::{Markup, html};

const WIDTH: f64 = 480.0;
const HEIGHT: f64 = 270.0;
/// The plot's left, top, right and bottom.
const PLOT: [f64; 4] = [72.0, 10.0, WIDTH - 22.0, HEIGHT - 42.0];
/// `page.css` has a colour for each.
pub(crate) const COLOURS: usize = 7;
/// A line with no more points than this shows each as a dot.
const MOST_DOTS: usize = 40;
/// A loss chart's top is at most this many times the median loss, so that the first steps do not flatten the rest.
const LOSS_RANGE: f64 = 2.0;

pub(crate) type Line<'a> = (&'a str, Vec<[f64; 2]>);

/// Round numbers that span `low..=high`.
struct Axis {
    first: f64,
    spacing: f64,
    intervals: u32,
}

impl Axis {
    fn spanning(low: f64, high: f64, least_spacing: f64) -> Self {
        let rough = (if high > low { high - low } else { 1.0 } / 5.0).max(least_spacing);
        let unit = 10_f64.powf(rough.log10().floor());
        let spacing = unit * [1.0, 2.0, 5.0].into_iter().find(|factor| factor * unit >= rough).unwrap_or(10.0);
        let first = (low / spacing).floor() * spacing;
        Self { first, spacing, intervals: (((high - first) / spacing).ceil() as u32).max(1) }
    }

    fn place(&self, value: f64, from: f64, to: f64) -> f64 {
        let fraction = (value - self.first) / (self.spacing * f64::from(self.intervals));
        ((from + (to - from) * fraction.clamp(0.0, 1.0)) * 10.0).round() / 10.0
    }

    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let decimals = (-self.spacing.log10().floor()).max(0.0) as usize;
        (0..=self.intervals).map(move |tick| {
            let value = self.first + self.spacing * f64::from(tick);
            let is_long = (decimals > 4 || self.spacing >= 1e6) && value != 0.0;
            (value, if is_long { format!("{value:.1e}") } else { format!("{value:.*}", decimals.min(4)) })
        })
    }
}

/// For a chart of losses.
pub(crate) fn ceiling_of(lines: &[Line<'_>]) -> Option<f64> {
    let median = |(_, points): &Line<'_>| {
        let mut values: Vec<_> = points.iter().map(|point| point[1].abs()).collect();
        values.sort_by(f64::total_cmp);
        values.get(values.len() / 2).copied()
    };
    lines.iter().filter_map(median).reduce(f64::max).map(|median| LOSS_RANGE * median)
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Chart<'a> {
    pub(crate) title: &'a str,
    /// The axes' labels.
    pub(crate) across: &'a str,
    pub(crate) up: &'a str,
    /// The horizontal axis runs from 0 to this. Above 1, it counts whole things.
    pub(crate) right: f64,
    pub(crate) least_top: f64,
    /// Values above it are drawn at the top.
    pub(crate) ceiling: Option<f64>,
    /// Where a vertical line stands.
    pub(crate) marker: Option<f64>,
}

impl Chart<'_> {
    pub(crate) fn of(self, lines: &[Line<'_>]) -> Markup {
        let ceiling = self.ceiling.unwrap_or(f64::INFINITY);
        let values = || lines.iter().flat_map(|(_, points)| points).map(|[_, value]| value.min(ceiling));
        let across = Axis::spanning(0.0, self.right, if self.right > 1.0 { 1.0 } else { 0.0 });
        let up = Axis::spanning(values().fold(0.0, f64::min), values().fold(self.least_top, f64::max), 0.0);
        let [left, top, right, bottom] = PLOT;
        let (x, y) = (|step| across.place(step, left, right), |value| up.place(value, bottom, top));
        html! {
            figure.chart {
                figcaption { (self.title) }
                svg viewBox=(format!("0 0 {WIDTH} {HEIGHT}")) role="img" aria-label=(self.title) {
                    @for (value, label) in up.ticks() {
                        line x1=(left) x2=(right) y1=(y(value)) y2=(y(value)) {}
                        text x=(left - 6.0) y=(y(value) + 4.0) text-anchor="end" { (label) }
                    }
                    @for (step, label) in across.ticks() {
                        text x=(x(step)) y=(bottom + 18.0) text-anchor="middle" { (label) }
                    }
                    text.axis x=(left.midpoint(right)) y=(HEIGHT - 4.0) { (self.across) }
                    text.axis x=(-top.midpoint(bottom)) y="13" transform="rotate(-90)" { (self.up) }
                    @if let Some(marker) = self.marker { line.marker x1=(x(marker)) x2=(x(marker)) y1=(top) y2=(bottom) {} }
                    @for (index, (name, points)) in lines.iter().enumerate() {
                        g class={ "series-" (index % COLOURS) } {
                            polyline points={ @for [step, value] in points { (x(*step)) "," (y(*value)) " " } } {}
                            @for [step, value] in points.iter().filter(|[_, value]| points.len() <= MOST_DOTS && *value <= ceiling) {
                                circle cx=(x(*step)) cy=(y(*value)) r="2.5" {
                                    title { (format!("{name} {value:.4}, {} {step}", self.across)) }
                                }
                            }
                        }
                    }
                }
                p.legend {
                    @for (index, (name, _)) in lines.iter().enumerate() {
                        span class={ "series-" (index % COLOURS) } { (name) }
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_round_and_cover_the_values() {
        let labels =
            |low, high| Axis::spanning(low, high, 0.0).ticks().map(|tick| tick.1).collect::<Vec<_>>().join(" ");
        assert_eq!(labels(0.0, 0.83), "0.0 0.2 0.4 0.6 0.8 1.0");
        assert_eq!(labels(-3.0, 17.0), "-5 0 5 10 15 20");
        assert_eq!(labels(0.0, 0.0), "0.0 0.2");
    }
}
