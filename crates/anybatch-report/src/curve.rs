//! A value over a run of any length, in a bounded number of points.

/// About as many as a chart is wide in pixels.
const MOST_POINTS: usize = 400;

/// Consecutive values, summed.
#[derive(Clone, Copy, Debug)]
struct Bucket {
    steps: f64,
    values: f64,
    count: u32,
}

impl Bucket {
    fn join(self, other: Self) -> Self {
        Self { steps: self.steps + other.steps, values: self.values + other.values, count: self.count + other.count }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Curve {
    buckets: Vec<Bucket>,
    /// A full bucket has two to the power of this many values.
    halvings: u32,
}

impl Curve {
    pub(crate) fn push(&mut self, step: f64, value: f64) {
        let own = Bucket { steps: step, values: value, count: 1 };
        match self.buckets.last_mut() {
            Some(last) if last.count < 1 << self.halvings => *last = last.join(own),
            _ => self.buckets.push(own),
        }
        if self.buckets.len() > MOST_POINTS {
            self.buckets =
                self.buckets.chunks(2).filter_map(|pair| pair.iter().copied().reduce(Bucket::join)).collect();
            self.halvings += 1;
        }
    }

    /// Mean step and mean value.
    pub(crate) fn points(&self) -> Vec<[f64; 2]> {
        self.buckets.iter().map(|each| [each.steps, each.values].map(|sum| sum / f64::from(each.count))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_line_stays_a_line_in_few_points() {
        let mut curve = Curve::default();
        (1..=100_000).for_each(|step| curve.push(f64::from(step), f64::from(3 * step)));
        let points = curve.points();
        assert!((MOST_POINTS / 2..=MOST_POINTS).contains(&points.len()), "{}", points.len());
        assert!(points.iter().all(|[step, value]| (value - 3.0 * step).abs() < 1e-6));
        assert!(points[0][0] < 500.0 && points[points.len() - 1][0] > 99_500.0);
    }
}
