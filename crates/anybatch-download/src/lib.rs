//! Fetches weights into a cache that runs and workers share. A file there is whole, or is not there.

mod address;
mod transfer;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::Duration;

use anybatch_core::{Error, Result};
use md5::{Digest, Md5};

pub use crate::address::Address;
use crate::transfer::Origin;

/// The environment variable that names a server or a folder which stands in for the publishers.
pub const MIRROR: &str = "ANYBATCH_MIRROR";

/// How often progress is reported, and so how long Ctrl-C may go unnoticed.
const POLL: Duration = Duration::from_millis(100);
const BUFFER_BYTES: usize = 1 << 16;
/// Enough of a file's start to tell a web page by.
const SNIFFED_BYTES: u64 = 256;

#[derive(Clone, Debug)]
pub struct Download {
    address: Address,
    origin: Origin,
    /// Where the file is kept.
    pub path: PathBuf,
}

/// Reads `source` to its end, and returns its MD5 in hexadecimal. `take` gets each piece, and may stop it.
fn digest(mut source: impl Read, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<String> {
    let (mut hasher, mut buffer) = (Md5::new(), vec![0; BUFFER_BYTES]);
    loop {
        match source.read(&mut buffer) {
            Ok(0) => return Ok(format!("{:032x}", u128::from_be_bytes(hasher.finalize().into()))),
            Ok(count) => {
                take(&buffer[..count])?;
                hasher.update(&buffer[..count]);
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

impl Download {
    /// `mirror` is the value of [`MIRROR`].
    pub fn new(address: Address, cache: &Path, mirror: Option<&str>) -> Self {
        let origin = match mirror.filter(|mirror| !mirror.is_empty() && address.is_published()) {
            Some(server) if server.contains("://") => {
                Origin::Url(format!("{}/{}", server.trim_end_matches('/'), address.place))
            }
            Some(folder) => Origin::File(Path::new(folder).join(&address.place)),
            None => Origin::Url(address.url.clone()),
        };
        Self { path: cache.join(&address.place), address, origin }
    }

    /// Where it would come from.
    pub fn origin(&self) -> String {
        self.origin.to_string()
    }

    /// Whether the cache has it. A copy that fails its publisher's hash does not count.
    pub fn is_cached(&self) -> bool {
        let hash = || File::open(&self.path).and_then(|file| digest(file, |_| Ok(())));
        self.path.is_file()
            && self.address.md5_prefix().is_none_or(|prefix| hash().is_ok_and(|md5| md5.starts_with(prefix)))
    }

    /// Brings the file into the cache, or waits while another process does. `watch` hears the bytes that have come and
    /// their total, where that is known, and may stop it. `otherwise` ends a refusal, with the user's other choices.
    pub fn fetch(&self, watch: &dyn Fn(u64, Option<u64>) -> Result<()>, otherwise: &str) -> Result<()> {
        let (sender, outcome) = channel();
        let abandoned = Arc::new(AtomicBool::new(false));
        // Locking, connecting and reading all block, and the user must still be heard.
        thread::spawn({
            let (download, abandoned) = (self.clone(), Arc::clone(&abandoned));
            move || sender.send(download.fetch_once(&abandoned))
        });
        let why = loop {
            match outcome.recv_timeout(POLL) {
                Ok(Ok(())) => return Ok(()),
                Ok(Err(error)) => break error.to_string(),
                Err(RecvTimeoutError::Disconnected) => break "a bug stopped the download".to_owned(),
                Err(RecvTimeoutError::Timeout) => {
                    let done = fs::metadata(self.draft()).map_or(0, |file| file.len());
                    let total = fs::read_to_string(self.lock()).ok().and_then(|text| text.parse().ok());
                    watch(done, total).inspect_err(|_| abandoned.store(true, Ordering::Relaxed))?;
                }
            }
        };
        Err(self.refusal(&why, otherwise))
    }

    fn refusal(&self, why: &str, otherwise: &str) -> Error {
        let mirror = if self.address.is_published() { format!(", or set {MIRROR} to a mirror") } else { String::new() };
        Error::Refused(format!(
            "cannot download {}: {why}\nDownload\n  {}\nyourself and save it as\n  {}\nor check HTTPS_PROXY{mirror}. \
             {otherwise}",
            self.origin,
            Origin::Url(self.address.url.clone()),
            self.path.display()
        ))
    }

    /// Only the holder of the lock writes to it.
    fn draft(&self) -> PathBuf {
        self.path.with_added_extension("partial")
    }

    /// Its text is the length of the file that is coming, for those who wait.
    fn lock(&self) -> PathBuf {
        self.path.with_added_extension("lock")
    }

    fn fetch_once(&self, abandoned: &AtomicBool) -> io::Result<()> {
        let folder = self.path.parent().expect("the file is in the cache");
        let unwritable = |error: io::Error| {
            io::Error::other(format!(
                "{} cannot be written ({error}); set XDG_CACHE_HOME to use another folder",
                folder.display()
            ))
        };
        fs::create_dir_all(folder).map_err(unwritable)?;
        let mut lock = File::options().append(true).create(true).open(self.lock()).map_err(unwritable)?;
        // The lock ends with the process, however that ends. Where there are no locks, each has a draft of its own.
        let draft = match lock.lock() {
            Ok(()) => self.draft(),
            Err(_) => self.draft().with_added_extension(std::process::id().to_string()),
        };
        if self.is_cached() {
            return Ok(());
        }
        let (source, length) = self.origin.open()?;
        let total = length.map(|length| length.to_string()).unwrap_or_default();
        lock.set_len(0).and_then(|()| lock.write_all(total.as_bytes())).map_err(unwritable)?;
        let mut file = File::create(&draft).map_err(unwritable)?;
        let md5 = digest(source, |bytes| {
            if abandoned.load(Ordering::Relaxed) {
                return Err(io::Error::other("it was interrupted"));
            }
            file.write_all(bytes).map_err(unwritable)
        });
        let kept = md5.and_then(|md5| self.check(&draft, &md5));
        let kept =
            kept.and_then(|()| file.sync_all().and_then(|()| fs::rename(&draft, &self.path)).map_err(unwritable));
        kept.inspect_err(|_| drop(fs::remove_file(&draft)))
    }

    /// Whatever passes is trusted from then on, so a login page must not.
    fn check(&self, draft: &Path, md5: &str) -> io::Result<()> {
        let mut start = Vec::new();
        File::open(draft)?.take(SNIFFED_BYTES).read_to_end(&mut start)?;
        let start = start.trim_ascii_start().to_ascii_lowercase();
        let why = match self.address.md5_prefix() {
            _ if start.is_empty() => "the response is empty".to_owned(),
            _ if start.starts_with(b"<!doctype") || start.starts_with(b"<html") => {
                "the response is a web page".to_owned()
            }
            Some(prefix) if !md5.starts_with(prefix) => {
                format!("its MD5 is {md5}, but the published MD5 begins with {prefix}")
            }
            _ => return Ok(()),
        };
        Err(io::Error::other(why))
    }
}
