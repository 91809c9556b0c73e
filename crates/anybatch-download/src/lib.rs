//! Fetches weights into a cache that runs and workers share. A file there is whole, or is not there.

mod address;
mod draft;
mod proxy;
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
use crate::draft::Draft;
use crate::transfer::{Origin, Piece, is_transient};

/// The environment variable that names a server or a folder which stands in for the publishers.
pub const MIRROR: &str = "ANYBATCH_MIRROR";

/// How often progress is reported, and so how long Ctrl-C may go unnoticed.
const POLL: Duration = Duration::from_millis(100);
/// Between attempts that gain nothing. They are short, since a machine without a network should hear of it soon.
const PAUSES: [Duration; 3] = [Duration::from_millis(250), Duration::from_secs(1), Duration::from_secs(4)];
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

/// Reads `source` to its end. `take` gets each piece, and may stop it.
fn drain(mut source: impl Read, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        match source.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(count) => take(&buffer[..count])?,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

/// In hexadecimal.
fn md5_of(file: &Path) -> io::Result<String> {
    let mut hasher = Md5::new();
    drain(File::open(file)?, |bytes| {
        hasher.update(bytes);
        Ok(())
    })?;
    Ok(format!("{:032x}", u128::from_be_bytes(hasher.finalize().into())))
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
        self.path.is_file()
            && self
                .address
                .md5_prefix()
                .is_none_or(|prefix| md5_of(&self.path).is_ok_and(|md5| md5.starts_with(prefix)))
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
                    let (done, total) = draft::progress(&self.path);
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

    fn unwritable(&self, error: &io::Error) -> io::Error {
        let folder = self.path.parent().expect("the file is in the cache").display();
        io::Error::other(format!("{folder} cannot be written ({error}); set XDG_CACHE_HOME to use another folder"))
    }

    fn fetch_once(&self, abandoned: &AtomicBool) -> io::Result<()> {
        let mut draft = Draft::take(&self.path).map_err(|error| self.unwritable(&error))?;
        if self.is_cached() {
            return Ok(());
        }
        if let Err(error) = self.complete(&mut draft, abandoned) {
            let kept = if draft.is_kept() { ". The same command resumes the download" } else { "" };
            return Err(io::Error::other(format!("{error}{kept}")));
        }
        let publish = || File::open(&draft.path)?.sync_all().and_then(|()| fs::rename(&draft.path, &self.path));
        let kept = self.check(&draft.path).and_then(|()| publish().map_err(|error| self.unwritable(&error)));
        kept.inspect_err(|_| drop(fs::remove_file(&draft.path)))
    }

    /// Tries again for as long as attempts get further, and a few times more.
    fn complete(&self, draft: &mut Draft, abandoned: &AtomicBool) -> io::Result<()> {
        let (mut pauses, mut furthest, mut attempts) = (PAUSES.iter(), 0, 0);
        loop {
            attempts += 1;
            let error = match self.attempt(draft, abandoned) {
                Err(error) if is_transient(&error) && !abandoned.load(Ordering::Relaxed) => error,
                outcome => return outcome,
            };
            if let Some((bytes, _)) = draft.held().filter(|&(bytes, _)| bytes > furthest) {
                (pauses, furthest) = (PAUSES.iter(), bytes);
            }
            thread::sleep(*pauses.next().ok_or_else(|| io::Error::other(format!("{error}, in {attempts} attempts")))?);
        }
    }

    fn attempt(&self, draft: &mut Draft, abandoned: &AtomicBool) -> io::Result<()> {
        let Piece { bytes, start, version } = self.origin.open(draft.held())?;
        let unwritable = |error| self.unwritable(&error);
        if start == 0 {
            draft.restart(version).map_err(unwritable)?;
        }
        let mut file = File::options().append(true).open(&draft.path).map_err(unwritable)?;
        drain(bytes, |bytes| {
            if abandoned.load(Ordering::Relaxed) {
                return Err(io::Error::other("it was interrupted"));
            }
            file.write_all(bytes).map_err(unwritable)
        })?;
        if draft.is_short() {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the response ends before the file does"));
        }
        Ok(())
    }

    /// Whatever passes is trusted from then on, so a login page must not.
    fn check(&self, draft: &Path) -> io::Result<()> {
        let (mut start, md5) = (Vec::new(), md5_of(draft)?);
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
