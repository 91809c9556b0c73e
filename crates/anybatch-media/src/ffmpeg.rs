//! Runs ffmpeg's programs, and collects their error output.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

/// A damaged video has an error per frame, and the first few say as much as all.
const STDERR_BYTES: u64 = 2000;
const STDERR_LINES: usize = 3;

pub(crate) fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    // In a group of its own it does not hear Ctrl-C, which would then look like its failure.
    command.args(["-hide_banner", "-v", "error"]).stdin(Stdio::null()).stdout(Stdio::null()).process_group(0);
    command
}

/// A name with a colon would otherwise be taken for a protocol.
pub(crate) fn address(path: &Path) -> OsString {
    [OsString::from("file:"), path.into()].into_iter().collect()
}

/// The arguments that open a file. One that is a playlist cannot send ffmpeg to the network.
pub(crate) fn input(path: &Path) -> [OsString; 4] {
    ["-protocol_whitelist".into(), "file".into(), "-i".into(), address(path)]
}

/// Whether what ffmpeg prints for these arguments has `word`. Releases and builds differ in options and encoders.
pub(crate) fn lists(arguments: &[&str], word: &str) -> bool {
    let listing = command("ffmpeg").args(arguments).stdout(Stdio::piped()).output();
    // An option's name may be followed by its syntax, as in `-fps_mode[:<stream_spec>]`.
    let is_separator = |each: char| !each.is_alphanumeric() && !"-_".contains(each);
    listing.is_ok_and(|listing| String::from_utf8_lossy(&listing.stdout).split(is_separator).any(|each| each == word))
}

/// Dropping it leaves no process.
pub(crate) struct Process {
    pub(crate) child: Child,
    /// A file, since a pipe that nobody reads would fill and stop the program.
    stderr: File,
}

impl Process {
    pub(crate) fn start(command: &mut Command) -> Result<Self, String> {
        let program = command.get_program().to_string_lossy().into_owned();
        let stderr = tempfile::tempfile().map_err(|error| format!("cannot make a temporary file ({error})"))?;
        match stderr.try_clone().and_then(|file| command.stderr(file).spawn()) {
            Ok(child) => Ok(Self { child, stderr }),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(format!("{program} is not on the PATH")),
            Err(error) => Err(format!("{program} does not start ({error})")),
        }
    }

    /// Closes its input and waits for it. Either way the text is its error output, which may be nothing.
    pub(crate) fn finish(&mut self) -> Result<String, String> {
        let status = self.child.wait().map_err(|error| error.to_string())?;
        let mut bytes = Vec::new();
        let read = self.stderr.rewind().and_then(|()| (&self.stderr).take(STDERR_BYTES).read_to_end(&mut bytes));
        read.map_err(|error| error.to_string())?;
        let text = String::from_utf8_lossy(&bytes).lines().take(STDERR_LINES).collect::<Vec<_>>().join(" / ");
        match (status.success(), text.is_empty()) {
            (true, _) => Ok(text),
            (false, true) => Err(format!("ffmpeg ended with {status}")),
            (false, false) => Err(text),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
