//! What is wrong with a dataset, where, and what to do about it.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};

/// How many findings of one kind a [`Refusal`] prints.
const PLACES_SHOWN: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Something unambiguous that was repaired in memory.
    Warning,
    /// Something that only the user can decide or mend.
    Error,
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Warning => "warning",
            Self::Error => "error",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub severity: Severity,
    /// The kind, such as `class-out-of-range`. `docs/check.md` lists them.
    pub code: &'static str,
    #[serde(serialize_with = "lossy")]
    pub file: PathBuf,
    /// Counted from 1.
    pub line: Option<u32>,
    /// What was found, with the offending value.
    pub message: String,
    pub remedy: String,
    /// Whether an error concerns only some images or objects, so that the rest can be used without them.
    #[serde(skip)]
    pub is_skippable: bool,
}

/// A file's name need not be UTF-8.
fn lossy<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

impl Finding {
    pub fn error(
        code: &'static str,
        file: impl Into<PathBuf>,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        let (file, message, remedy) = (file.into(), message.into(), remedy.into());
        Self { severity: Severity::Error, code, file, line: None, message, remedy, is_skippable: false }
    }

    pub fn warning(
        code: &'static str,
        file: impl Into<PathBuf>,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self { severity: Severity::Warning, ..Self::error(code, file, message, remedy) }
    }

    pub fn at(self, line: impl Into<Option<u32>>) -> Self {
        Self { line: line.into(), ..self }
    }

    pub fn skippable(self) -> Self {
        Self { is_skippable: true, ..self }
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }

    pub fn place(&self) -> String {
        match self.line {
            Some(line) => format!("{}:{line}", self.file.display()),
            None => self.file.display().to_string(),
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}; {}", self.place(), self.message, self.remedy)
    }
}

/// Why data cannot be used: at least one error, then any warnings that were met on the way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub findings: Vec<Finding>,
}

impl From<Finding> for Refusal {
    fn from(finding: Finding) -> Self {
        Self { findings: vec![finding] }
    }
}

impl std::error::Error for Refusal {}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&grouped(&self.findings))
    }
}

/// Each kind with its count, its first places and their remedies.
pub fn grouped(findings: &[Finding]) -> String {
    let mut lines = Vec::new();
    for kind in by_kind(findings) {
        let first = kind[0];
        lines.push(format!("{} ({}):", first.code, counted(kind.len(), &first.severity.to_string())));
        let shown = &kind[..kind.len().min(PLACES_SHOWN)];
        lines.extend(shown.iter().map(|finding| format!("  {}: {}", finding.place(), finding.message)));
        if kind.len() > shown.len() {
            lines.push(format!("  and {} more", kind.len() - shown.len()));
        }
        let mut remedies: Vec<_> = shown.iter().map(|finding| format!("  fix: {}", finding.remedy)).collect();
        remedies.dedup();
        lines.extend(remedies);
    }
    lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
}

/// Names and values come from files, and must not steer a terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\t', "\u{fffd}")
}

/// Runs `work` on images or objects that are left out if it finds an error in them.
pub(crate) fn marked_skippable<T>(findings: &mut Vec<Finding>, work: impl FnOnce(&mut Vec<Finding>) -> T) -> T {
    let earlier = findings.len();
    let outcome = work(findings);
    findings[earlier..].iter_mut().for_each(|finding| finding.is_skippable = true);
    outcome
}

/// What `work` gives, and whether it found an error.
pub(crate) fn noting_errors<T>(findings: &mut Vec<Finding>, work: impl FnOnce(&mut Vec<Finding>) -> T) -> (T, bool) {
    let earlier = findings.len();
    let outcome = work(findings);
    (outcome, findings[earlier..].iter().any(Finding::is_error))
}

/// One short message per kind, with its count and first place.
pub fn summarise(findings: &[Finding]) -> Vec<String> {
    let summary = |kind: Vec<&Finding>| {
        let first = kind[0];
        match kind.len() {
            1 => format!("{}: {}: {}", first.code, first.place(), first.message),
            count => format!("{} ({count} times), first at {}: {}", first.code, first.place(), first.message),
        }
    };
    by_kind(findings).into_iter().map(|kind| printable(&summary(kind))).collect()
}

/// Non-empty groups, errors first and otherwise in the order met.
fn by_kind(findings: &[Finding]) -> Vec<Vec<&Finding>> {
    let mut kinds: Vec<Vec<&Finding>> = Vec::new();
    for finding in findings {
        match kinds.iter_mut().find(|kind| (kind[0].code, kind[0].severity) == (finding.code, finding.severity)) {
            Some(kind) => kind.push(finding),
            None => kinds.push(vec![finding]),
        }
    }
    kinds.sort_by_key(|kind| kind[0].severity == Severity::Warning);
    kinds
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn findings() -> Vec<Finding> {
        let mut findings = vec![Finding::warning("box-clipped", "b.txt", "too wide", "redraw it")];
        findings.extend((1..=5).map(|line| Finding::error("bad-row", "a.txt", "3 fields", "write 5").at(line)));
        findings
    }

    #[test]
    fn a_refusal_leads_with_errors_and_shows_the_first_places() {
        let expected = "bad-row (5 errors):\n  a.txt:1: 3 fields\n  a.txt:2: 3 fields\n  a.txt:3: 3 fields\n  \
                        and 2 more\n  fix: write 5\nbox-clipped (1 warning):\n  b.txt: too wide\n  fix: redraw it";
        assert_eq!(Refusal { findings: findings() }.to_string(), expected);
    }

    #[test]
    fn a_summary_has_one_message_a_kind() {
        let expected = ["bad-row (5 times), first at a.txt:1: 3 fields", "box-clipped: b.txt: too wide"];
        assert_eq!(summarise(&findings()), expected);
    }
}
