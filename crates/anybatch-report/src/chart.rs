//! Line charts over a run's steps, as SVG.

use maud::{Markup, html};

const WIDTH: f64 = 480.0;
const HEIGHT: f64 = 240.0;
/// The plot's left, top, right and bottom.
const PLOT: [f64; 4] = [52.0, 10.0, WIDTH - 18.0, HEIGHT - 22.0];
/// `page.css` has a colour for each.
const COLOURS: usize = 7;
/// A line with no more points than this shows each as a dot.
const MOST_DOTS: usize = 40;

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

/// Values above `ceiling` are drawn at the top.
pub(crate) fn chart(title: &str, lines: &[Line<'_>], steps: u64, ceiling: f64) -> Markup {
    let values = || lines.iter().flat_map(|(_, points)| points).map(|[_, value]| value.min(ceiling));
    let across = Axis::spanning(0.0, steps as f64, 1.0);
    let up = Axis::spanning(values().fold(0.0, f64::min), values().fold(0.0, f64::max), 0.0);
    let [left, top, right, bottom] = PLOT;
    let (x, y) = (|step| across.place(step, left, right), |value| up.place(value, bottom, top));
    html! {
        figure.chart {
            figcaption { (title) }
            svg viewBox=(format!("0 0 {WIDTH} {HEIGHT}")) role="img" aria-label=(title) {
                @for (value, label) in up.ticks() {
                    line x1=(left) x2=(right) y1=(y(value)) y2=(y(value)) {}
                    text x=(left - 6.0) y=(y(value) + 4.0) text-anchor="end" { (label) }
                }
                @for (step, label) in across.ticks() {
                    text x=(x(step)) y=(HEIGHT - 5.0) text-anchor="middle" { (label) }
                }
                @for (index, (name, points)) in lines.iter().enumerate() {
                    g class={ "series-" (index % COLOURS) } {
                        polyline points={ @for [step, value] in points { (x(*step)) "," (y(*value)) " " } } {}
                        @for [step, value] in points.iter().filter(|_| points.len() <= MOST_DOTS) {
                            circle cx=(x(*step)) cy=(y(*value)) r="2.5" {
                                title { (format!("{name} {value:.4} at step {step}")) }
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
