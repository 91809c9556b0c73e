//! Measurements kept between runs. A file that is missing, damaged or unwritable only costs a measurement.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::pager::bypasses_cache;
use crate::{Measurements, Request, Result, Workload, measure};

#[derive(Serialize, Deserialize)]
struct Entry {
    subject: String,
    /// Usage before the probes. What they added to it carries over to another process; the rest does not.
    loaded: u64,
    measured: Measurements,
}

fn path_of(folder: &Path, subject: &str) -> PathBuf {
    let mut hasher = DefaultHasher::new();
    subject.hash(&mut hasher);
    folder.join(format!("{:016x}.json", hasher.finish()))
}

fn store(path: &Path, entry: &Entry) -> Option<()> {
    fs::create_dir_all(path.parent()?).ok()?;
    let file = tempfile::NamedTempFile::new_in(path.parent()?).ok()?;
    fs::write(&file, serde_json::to_vec(entry).ok()?).ok()?;
    file.persist(path).ok().map(drop)
}

/// Like [`measure`], but once only for each `subject`, which must name all that the measurements depend on.
pub fn measure_once(
    workload: &mut dyn Workload,
    request: &Request,
    folder: &Path,
    subject: &str,
) -> Result<Measurements> {
    let subject =
        format!("{} {subject} {} {}", env!("CARGO_PKG_VERSION"), request.backing.folder.display(), bypasses_cache());
    let path = path_of(folder, &subject);
    let loaded = workload.usage()?;
    let stored = fs::read(&path).ok().and_then(|bytes| serde_json::from_slice::<Entry>(&bytes).ok());
    if let Some(entry) = stored.filter(|entry| entry.subject == subject) {
        return Ok(Measurements {
            fixed: loaded + entry.measured.fixed.saturating_sub(entry.loaded),
            ..entry.measured
        });
    }
    let entry = Entry { subject, loaded, measured: measure(workload, request)? };
    if !entry.measured.is_partial {
        store(&path, &entry);
    }
    Ok(entry.measured)
}
