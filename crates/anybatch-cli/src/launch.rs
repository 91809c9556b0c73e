//! `anybatch run`, which becomes the user's own script. Doc comments on the arguments are the help text.
//!
//! The process is replaced, so the arguments, streams, signals and exit status are the script's own. The settings
//! travel in the environment, to a `sitecustomize.py` that the script and every Python that it starts will import.

use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, iter};

use anybatch_core::{Bytes, Error, Result};
use anybatch_memory::pager::check_folder;
use anybatch_run::Runtime;
use clap::Args;

/// Prints the package's folder as the last line. It imports nothing from the working directory.
const FIND_PACKAGE: &str = "import sys; sys.path[:] = filter(None, sys.path); import os, anybatch; \
    print(flush=True); os.write(1, os.fsencode(anybatch.__path__[0])); os._exit(0)";

#[derive(Args)]
#[command(
    args_override_self = true,
    override_usage = "anybatch run [OPTIONS] (SCRIPT | -m MODULE | COMMAND) [ARGS]...",
    after_help = "\
Examples:
  anybatch run --memory 6GiB train.py --batch-size 64
  anybatch run --memory 6GiB -m package.train
  anybatch run --memory 6GiB yolo train data=data.yaml imgsz=1920 batch=16
  anybatch run --memory 6GiB torchrun --nproc-per-node 2 train.py"
)]
pub(crate) struct RunArgs {
    /// The memory budget of each training process, such as 3GiB. On a GPU it limits GPU memory; on a CPU, the whole process [default: the free memory]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Bytes>,
    /// With a GPU, the RAM for offloaded tensors [default: half of the free RAM]
    #[arg(long, value_name = "SIZE")]
    host_memory: Option<Bytes>,
    /// The folder for offloaded tensors that do not fit in RAM [default: the user's cache folder]
    #[arg(long, value_name = "DIR")]
    page_dir: Option<PathBuf>,
    /// Force a memory strategy
    #[arg(long, value_name = "NAME", default_value = "auto", value_parser = ["auto", "whole", "rebuild", "recompute", "offload", "split"])]
    strategy: String,
    /// Run a module, as python -m does
    #[arg(short = 'm')]
    is_module: bool,
    /// A .py file, a module or a command, and then its own arguments
    #[arg(required = true, value_name = "ARGS", trailing_var_arg = true)]
    words: Vec<OsString>,
}

impl RunArgs {
    /// Returns only if the script cannot start.
    pub(crate) fn exec(&self, runtime: &dyn Runtime) -> Result<Infallible> {
        let python = runtime.python()?;
        let mut command = self.command(&python)?;
        for (name, value) in self.settings()? {
            // An outer `anybatch run` may have left a value.
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        let error = command.env("PYTHONPATH", python_path(&hook_folder(&python)?, env::var_os("PYTHONPATH"))?).exec();
        Err(Error::Refused(format!("cannot start {}: {error}", command.get_program().display())))
    }

    fn command(&self, python: &Path) -> Result<Command> {
        let (name, arguments) = self.words.split_first().expect("clap requires a word");
        let (name, mut command) = (Path::new(name), Command::new(python));
        if self.is_module {
            command.arg("-m").arg(name);
        } else if name.extension().is_none_or(|extension| extension != "py") {
            command = Command::new(find_command(name, &env::var_os("PATH").unwrap_or_default(), python)?);
        } else if name.exists() {
            command.arg(name);
        } else {
            let remedy = "check the path, which starts from the working directory";
            return Err(Error::Refused(format!("there is no script {}; {remedy}", name.display())));
        }
        command.args(arguments);
        Ok(command)
    }

    /// The variables that `sitecustomize.py` reads.
    fn settings(&self) -> Result<[(&'static str, Option<OsString>); 4]> {
        let size = |size: Option<Bytes>| size.map(|Bytes(bytes)| format!("{bytes}B").into());
        Ok([
            ("ANYBATCH_RUN_MEMORY", size(self.memory)),
            ("ANYBATCH_RUN_HOST_MEMORY", size(self.host_memory)),
            ("ANYBATCH_RUN_PAGE_DIR", self.page_dir.as_deref().map(checked_page_dir).transpose()?),
            ("ANYBATCH_RUN_STRATEGY", Some((&self.strategy).into())),
        ])
    }
}

/// Absolute, since the script may change its working directory.
fn checked_page_dir(folder: &Path) -> Result<OsString> {
    check_folder(folder, 0)?;
    let cannot = |error| Error::Refused(format!("cannot page to {}: {error}", folder.display()));
    path::absolute(folder).map(OsString::from).map_err(cannot)
}

/// As a shell would, and then beside the interpreter, which serves a virtual environment that is not activated.
fn find_command(name: &Path, search_path: &OsStr, python: &Path) -> Result<PathBuf> {
    let is_executable =
        |file: &Path| file.metadata().is_ok_and(|facts| facts.is_file() && facts.permissions().mode() & 0o111 != 0);
    let (has_folder, beside_python) = (name.as_os_str().as_bytes().contains(&b'/'), python.with_file_name(""));
    let found = if has_folder {
        is_executable(name).then(|| name.to_owned())
    } else {
        let folders = env::split_paths(search_path).filter(|folder| !folder.as_os_str().is_empty());
        folders.chain([beside_python.clone()]).map(|folder| folder.join(name)).find(|file| is_executable(file))
    };
    found.ok_or_else(|| {
        let shown = name.display();
        Error::Refused(if is_executable(name) {
            format!("{shown} is not on the PATH; for the file in this folder, write ./{shown}")
        } else if name.is_file() {
            format!("{shown} is neither a .py file nor executable; put its interpreter first, such as python or sh")
        } else if has_folder {
            format!("there is no file {shown}")
        } else {
            let folder = beside_python.display();
            format!("there is no command {shown} on the PATH or in {folder}; for a module, write -m {shown}")
        })
    })
}

/// The folder that holds `sitecustomize.py`, and nothing else.
fn hook_folder(python: &Path) -> Result<PathBuf> {
    let cannot = |why: &str| Error::Failed(format!("cannot find anybatch's files with {}: {why}", python.display()));
    let answer = Command::new(python).args(["-c", FIND_PACKAGE]).stdin(Stdio::null()).output();
    let answer = answer.map_err(|error| cannot(&error.to_string()))?;
    match answer.stdout.rsplit(|&byte| byte == b'\n').next() {
        Some(package) if answer.status.success() => Ok(Path::new(OsStr::from_bytes(package)).join("launch")),
        _ => Err(cannot(String::from_utf8_lossy(&answer.stderr).trim())),
    }
}

fn python_path(hook: &Path, inherited: Option<OsString>) -> Result<OsString> {
    // Python ignores an empty variable, but takes an empty entry for the working directory.
    let inherited = inherited.filter(|value| !value.is_empty());
    env::join_paths(iter::once(hook.to_owned()).chain(inherited.iter().flat_map(env::split_paths))).map_err(|_| {
        Error::Refused(format!("PYTHONPATH cannot hold {}; install anybatch in a path with no colon", hook.display()))
    })
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};

    use super::*;

    #[test]
    fn the_path_comes_before_the_interpreters_folder() {
        let root = tempfile::tempdir().unwrap();
        let files = [("path/both", 0o755), ("venv/both", 0o755), ("path/data", 0o644), ("venv/data", 0o755)];
        for (name, mode) in files {
            let file = root.path().join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(&file, "").unwrap();
            fs::set_permissions(file, Permissions::from_mode(mode)).unwrap();
        }
        let (search_path, python) = (root.path().join("path"), root.path().join("venv/python"));
        let find = |name: &str| find_command(Path::new(name), search_path.as_os_str(), &python);
        assert_eq!(find("both").unwrap(), root.path().join("path/both"));
        assert_eq!(find("data").unwrap(), root.path().join("venv/data"));
        assert!(find("absent").unwrap_err().to_string().contains("write -m absent"));
    }

    #[test]
    fn the_users_python_path_keeps_its_meaning() {
        for (inherited, wanted) in [(None, "/hook"), (Some(""), "/hook"), (Some(":a:b"), "/hook::a:b")] {
            assert_eq!(python_path(Path::new("/hook"), inherited.map(OsString::from)).unwrap(), wanted);
        }
    }
}
