//! Pages that are written where the user says.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use anybatch_core::{Error, Result};
use anybatch_report::{History, is_own_page};

use crate::store::{self, METRICS, REPORT, folder_of, trained};

pub(crate) fn history_of(run: &Path) -> io::Result<History> {
    History::read(BufReader::new(File::open(run.join(METRICS))?))
}

/// Only an earlier page is replaced, and not a run's own. `flag` is how the user names the file.
pub(crate) fn check_vacant(path: &Path, flag: &str) -> Result<()> {
    let mut start = Vec::new();
    // Opening a pipe would wait.
    let is_page = path.is_file()
        && File::open(path).and_then(|file| file.take(256).read_to_end(&mut start)).is_ok()
        && is_own_page(&start);
    let why = match () {
        () if path.is_dir() => "is a folder",
        () if path.ends_with(REPORT) && trained::is_run(folder_of(path)) => "is the run's own report",
        () if path.symlink_metadata().is_ok() && !is_page => "exists, and is not a page that anybatch wrote",
        () => return Ok(()),
    };
    Err(Error::Refused(format!("{} {why}; give {flag} another file name", path.display())))
}

/// For a page that was asked for with `flag`.
pub(crate) fn write_page(path: &Path, flag: &str, html: &str) -> Result<()> {
    store::write_files(&[(path, html.as_bytes())]).map_err(|error| {
        Error::Failed(format!("cannot write {}: {error}; give {flag} another file name", path.display()))
    })
}
