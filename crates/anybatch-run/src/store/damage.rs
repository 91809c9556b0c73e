//! Tells a file of weights that was cut short or overwritten, and what in the run folder can replace it.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use anybatch_core::{Error, Result};
use serde_json::{Map, Value};

use super::{BEST, Checkpoints, LAST, quoted};

/// A checkpoint's weights. The average is what a run with an EMA saves.
const IN_A_CHECKPOINT: [&str; 2] = ["average.safetensors", "network.safetensors"];

/// Safetensors has the length of a JSON header, the header, and the tensors at the offsets that the header gives.
fn fault(path: &Path) -> io::Result<Option<String>> {
    let mut file = File::open(path)?;
    let (found, mut start) = (file.metadata()?.len(), [0; 8]);
    if found < 8 {
        return Ok(Some(format!("it has only {found} bytes")));
    }
    file.read_exact(&mut start)?;
    let header_bytes = u64::from_le_bytes(start);
    let Ok(header) = serde_json::from_reader::<_, Map<String, Value>>(BufReader::new(file.take(header_bytes))) else {
        return Ok(Some("its header cannot be read".into()));
    };
    let end = header.values().filter_map(|tensor| tensor["data_offsets"][1].as_u64()).max().unwrap_or(0);
    let wanted = header_bytes.saturating_add(end).saturating_add(8);
    Ok((found != wanted).then(|| format!("it has {found} bytes instead of {wanted}")))
}

pub(crate) fn is_whole(path: &Path) -> bool {
    matches!(fault(path), Ok(None))
}

/// Ends with a command, if one helps.
fn remedy(run: &Path, name: &str) -> String {
    let file = quoted(&run.join(name));
    let sources = if name == BEST { &[BEST][..] } else { &IN_A_CHECKPOINT };
    let whole_copy = Checkpoints::of(run).newest_first().into_iter().find_map(|(step, checkpoint)| {
        let copy = sources.iter().map(|name| checkpoint.join(name)).find(|copy| copy.exists())?;
        is_whole(&copy).then_some((step, copy))
    });
    match whole_copy {
        Some((step, copy)) => {
            // The damaged file may be a link to another checkpoint's, so it is replaced and not written through.
            format!(
                ", or take it from the checkpoint of step {step}:\n  cp --remove-destination {} {file}",
                quoted(&copy)
            )
        }
        None if name == BEST && is_whole(&run.join(LAST)) => {
            format!(", or delete it to use {LAST} instead:\n  rm {file}")
        }
        None => ", or train again".into(),
    }
}

/// `name` is the run's best or last weights.
pub(super) fn check(run: &Path, name: &str) -> Result<()> {
    let file = run.join(name);
    let message = match fault(&file) {
        Ok(None) => return Ok(()),
        Ok(Some(why)) => format!("{} is damaged: {why}; restore it from a copy{}", file.display(), remedy(run, name)),
        Err(error) => format!("cannot read {}: {error}; make it readable", file.display()),
    };
    Err(Error::Refused(message))
}
