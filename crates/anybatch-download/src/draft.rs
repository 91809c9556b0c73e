//! A file that is still coming. It outlives a failed or killed process, so that the next one can resume it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// Tells one file at an address from another.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Version {
    pub(crate) length: Option<u64>,
    /// The value for `If-Range`.
    pub(crate) validator: Option<String>,
    /// A validator means something only at the address that gave it.
    pub(crate) place: String,
}

impl Version {
    fn to_text(&self) -> String {
        let length = self.length.map(|length| length.to_string()).unwrap_or_default();
        format!("{length}\n{}\n{}", self.validator.as_deref().unwrap_or_default(), self.place)
    }

    fn read(file: &Path) -> Self {
        let text = fs::read_to_string(file).unwrap_or_default();
        let mut lines = text.lines();
        let length = lines.next().and_then(|line| line.parse().ok());
        let validator = lines.next().filter(|line| !line.is_empty()).map(str::to_owned);
        Self { length, validator, place: lines.next().unwrap_or_default().to_owned() }
    }
}

/// Only the holder of the lock writes to it.
fn shared_draft(target: &Path) -> PathBuf {
    target.with_added_extension("partial")
}

/// Its text is the version of the shared draft.
fn lock_file(target: &Path) -> PathBuf {
    target.with_added_extension("lock")
}

/// The bytes that have come and their total, whichever process fetches them.
pub(crate) fn progress(target: &Path) -> (u64, Option<u64>) {
    (fs::metadata(shared_draft(target)).map_or(0, |file| file.len()), Version::read(&lock_file(target)).length)
}

/// Dropping it removes the bytes, unless they can be resumed.
pub(crate) struct Draft {
    pub(crate) path: PathBuf,
    /// `None` on a file system without locks, where each process has a draft of its own.
    lock: Option<File>,
    version: Version,
}

impl Draft {
    /// Waits while another process has it. The lock ends with the process, however that ends.
    pub(crate) fn take(target: &Path) -> io::Result<Self> {
        fs::create_dir_all(target.parent().expect("the file is in the cache"))?;
        let (lock, path) = (File::options().append(true).create(true).open(lock_file(target))?, shared_draft(target));
        Ok(if lock.lock().is_ok() {
            Self { path, lock: Some(lock), version: Version::read(&lock_file(target)) }
        } else {
            let path = path.with_added_extension(std::process::id().to_string());
            Self { path, lock: None, version: Version::default() }
        })
    }

    fn len(&self) -> u64 {
        fs::metadata(&self.path).map_or(0, |file| file.len())
    }

    /// How many bytes there are to resume from, and of which version.
    pub(crate) fn held(&self) -> Option<(u64, &Version)> {
        let Version { length, validator, .. } = &self.version;
        Some((self.len(), &self.version)).filter(|&(bytes, _)| bytes > 0 && length.is_some() && validator.is_some())
    }

    pub(crate) fn is_kept(&self) -> bool {
        self.lock.is_some() && self.held().is_some()
    }

    pub(crate) fn is_short(&self) -> bool {
        self.version.length.is_some_and(|length| self.len() != length)
    }

    /// The old bytes go first, so that they never lie under the new version.
    pub(crate) fn restart(&mut self, version: Version) -> io::Result<()> {
        File::create(&self.path)?.sync_all()?;
        if let Some(lock) = &mut self.lock {
            lock.set_len(0).and_then(|()| lock.write_all(version.to_text().as_bytes()))?;
        }
        self.version = version;
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.is_kept() {
            fs::remove_file(&self.path).ok();
        }
    }
}
