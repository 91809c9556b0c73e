//! Where the page file may go.

use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::{Bytes, Error, Result};

const TMPFS_MAGIC: u32 = 0x0102_1994;
const RAMFS_MAGIC: u32 = 0x8584_58f6;

/// anybatch's folder in the user's cache.
pub fn cache_folder() -> PathBuf {
    let configured = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = configured.or_else(|| Some(env::home_dir()?.join(".cache")));
    cache.unwrap_or_else(|| "/var/tmp".into()).join("anybatch")
}

/// Refuses a folder that cannot take `bytes` of pages, or whose files are themselves memory.
pub fn check_folder(folder: &Path, bytes: u64) -> Result<()> {
    let refuse =
        |why: String| Error::Refused(format!("cannot page to {}: {why}; choose another --page-dir", folder.display()));
    fs::create_dir_all(folder)
        .and_then(|()| tempfile::tempfile_in(folder))
        .map_err(|error| refuse(error.to_string()))?;
    let disk = rustix::fs::statfs(folder).map_err(|error| refuse(error.to_string()))?;
    if matches!(disk.f_type as u32, TMPFS_MAGIC | RAMFS_MAGIC) {
        return Err(refuse("this folder is in RAM (tmpfs or ramfs), so paging there would free no memory".into()));
    }
    let free = disk.f_bavail * disk.f_bsize as u64;
    if free < bytes {
        return Err(refuse(format!(
            "a step needs {} of disk space there, and only {} is free",
            Bytes(bytes),
            Bytes(free)
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_without_room_is_refused() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
        assert!(check_folder(folder, 1 << 60).unwrap_err().to_string().contains("is free"));
    }
}
