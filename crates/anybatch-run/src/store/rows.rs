//! Winds `metrics.jsonl` back to a checkpoint.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use serde::Deserialize;

use super::Progress;

#[derive(Deserialize)]
struct Row {
    step: u64,
}

/// Leaves the whole rows that the checkpoint had, and returns their bytes. The file is changed in place, through
/// `appender`, which holds its lock.
pub(super) fn rewind(path: &Path, mut appender: &File, progress: &Progress) -> io::Result<u64> {
    let mut rows = BufReader::new(File::open(path)?.take(progress.metrics_bytes));
    // Only the rows after the first bad one are held in memory.
    let (mut intact, mut after_damage, mut line) = (0, None::<Vec<u8>>, Vec::new());
    while rows.read_until(b'\n', &mut line)? > 0 {
        // After an earlier repair, an older checkpoint's length may reach into later steps.
        let is_kept =
            line.ends_with(b"\n") && serde_json::from_slice(&line).is_ok_and(|row: Row| row.step <= progress.step);
        match (is_kept, &mut after_damage) {
            (true, None) => intact += line.len() as u64,
            (true, Some(held)) => held.extend(&line),
            (false, None) => after_damage = Some(Vec::new()),
            (false, Some(_)) => {}
        }
        line.clear();
    }
    let held = after_damage.unwrap_or_default();
    appender.set_len(intact).and_then(|()| appender.write_all(&held))?;
    Ok(intact + held.len() as u64)
}
