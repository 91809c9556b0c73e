//! The doctor's result, as a table and as JSON.

use std::fmt;

use anybatch_core::{Bytes, MIB};
use serde::Serialize;
use serde_json::{Map, Value};

use super::checks::{Case, Check, Strategy};
use super::verdict::{self, Figures, Limits};

const HEADINGS: [&str; 10] =
    ["check", "result", "gradient", "limit", "statistics", "MiB", "x plain", "moved MiB", "ms", "x plain"];
/// The columns from this one on hold numbers.
const FIRST_NUMBER: usize = 2;

#[derive(Serialize)]
pub(super) struct Row {
    name: String,
    pub(super) ok: bool,
    /// Why it failed.
    error: Option<String>,
    strategy: Strategy,
    #[serde(flatten)]
    case: Case,
    #[serde(flatten)]
    figures: Option<Figures>,
    #[serde(flatten)]
    limits: Option<Limits>,
    /// Multiples of the plain step's.
    memory_ratio: Option<f64>,
    time_ratio: Option<f64>,
}

impl Row {
    pub(super) fn measured(check: &Check, found: Figures, plain: Option<&Figures>, is_gpu: bool) -> Self {
        let failures = verdict::failures(check, &found, plain, is_gpu);
        Self {
            ok: failures.is_empty(),
            error: (!failures.is_empty()).then(|| failures.join("; ")),
            limits: Some(Limits::of(check.case.precision, plain)),
            memory_ratio: plain.map(|plain| found.memory_ratio(plain)),
            time_ratio: plain.map(|plain| found.seconds / plain.seconds),
            figures: Some(found),
            ..Self::unmeasured(check, String::new())
        }
    }

    pub(super) fn unmeasured(check: &Check, error: String) -> Self {
        let (name, Check { case, strategy }, error) = (check.name(), *check, Some(error));
        Self {
            name,
            ok: false,
            error,
            strategy,
            case,
            figures: None,
            limits: None,
            memory_ratio: None,
            time_ratio: None,
        }
    }

    fn cells(&self) -> Vec<String> {
        let mut cells = vec![self.name.clone(), if self.ok { "ok" } else { "FAILED" }.into()];
        if let Some((found, limits)) = self.figures.as_ref().zip(self.limits) {
            let error = |error: Option<f64>| error.map_or("NaN".into(), |error| format!("{error:.1e}"));
            let ratio = |ratio: Option<f64>| ratio.map_or("-".into(), |ratio| format!("{ratio:.2}"));
            let moved = found.plan.as_ref().map(|plan| plan.moved_bytes).filter(|&bytes| bytes > 0);
            cells.extend([
                error(found.gradient_error),
                error(Some(limits.gradient_limit)),
                error(found.statistics_error),
                (found.step_bytes() / MIB).to_string(),
                ratio(self.memory_ratio),
                moved.map_or("-".into(), |bytes| bytes.div_ceil(MIB).to_string()),
                format!("{:.0}", found.seconds * 1e3),
                ratio(self.time_ratio),
            ]);
        }
        cells
    }
}

#[derive(Serialize)]
pub(super) struct Report {
    pub(super) ok: bool,
    pub(super) device: String,
    pub(super) total_bytes: u64,
    pub(super) driver: Option<String>,
    pub(super) platform: String,
    pub(super) versions: Map<String, Value>,
    pub(super) memory_source: String,
    pub(super) checks: Vec<Row>,
}

impl Report {
    pub(super) fn summary(&self) -> String {
        match (self.checks.iter().filter(|row| !row.ok).count(), self.checks.len()) {
            (0, all) => format!("all {all} checks passed"),
            (failed, all) => format!("{failed} of {all} checks failed"),
        }
    }

    fn write_table(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines: Vec<_> =
            [HEADINGS.map(String::from).into()].into_iter().chain(self.checks.iter().map(Row::cells)).collect();
        let width = |column: usize| lines.iter().filter_map(|cells| cells.get(column)).map(String::len).max();
        for cells in &lines {
            let padded = cells.iter().enumerate().map(|(column, cell)| match width(column).unwrap_or(0) {
                width if column < FIRST_NUMBER => format!("{cell:<width$}"),
                width => format!("{cell:>width$}"),
            });
            writeln!(f, "{}", padded.collect::<Vec<_>>().join("  ").trim_end())?;
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let versions =
            self.versions.iter().map(|(name, version)| format!("{name} {}", version.as_str().unwrap_or("?")));
        writeln!(f, "versions {}", versions.collect::<Vec<_>>().join(", "))?;
        writeln!(f, "system   {}", self.platform)?;
        writeln!(f, "device   {}, {}", self.device, Bytes(self.total_bytes))?;
        writeln!(f, "driver   {}", self.driver.as_deref().unwrap_or("none"))?;
        writeln!(f, "memory   a step's peak above the memory at rest, from {}", self.memory_source)?;
        writeln!(f, "errors   relative to plain PyTorch in fp64\n")?;
        self.write_table(f)?;
        writeln!(f)?;
        for Row { name, error, .. } in &self.checks {
            error.iter().try_for_each(|error| writeln!(f, "{name}: {}", error.trim_end().replace('\n', "\n    ")))?;
        }
        f.write_str(&self.summary())
    }
}

#[cfg(test)]
mod tests {
    use super::super::checks::{Precision, list};
    use super::super::verdict::tests::plain;
    use super::*;

    #[test]
    fn a_check_that_raised_is_a_row_with_its_error() {
        let checks = list(false, &[Precision::Bf16], &[Strategy::Page]);
        let rows = [
            Row::measured(&checks[0], Figures { peak_bytes: 80 * MIB + 500, ..plain() }, None, false),
            Row::unmeasured(&checks[1], "OSError: no space".into()),
        ];
        let report = Report {
            ok: false,
            device: "cpu".into(),
            total_bytes: MIB,
            driver: None,
            platform: "Linux".into(),
            versions: Map::new(),
            memory_source: "the kernel".into(),
            checks: rows.into(),
        };
        let table = "
check       result  gradient   limit  statistics  MiB  x plain  moved MiB   ms  x plain
bf16 plain  ok        7.0e-3  5.0e-2      1.0e-3   80        -          -  500        -
bf16 page   FAILED

bf16 page: OSError: no space
1 of 2 checks failed";
        assert!(report.to_string().ends_with(table), "{report}");
        let rows = &serde_json::to_value(&report).unwrap()["checks"];
        assert_eq!((&rows[0]["ok"], &rows[0]["error"]), (&Value::Bool(true), &Value::Null));
        assert_eq!((&rows[1]["name"], &rows[1]["error"]), (&"bf16 page".into(), &"OSError: no space".into()));
    }
}
