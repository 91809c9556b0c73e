//! What the kernel says about this process's memory and the machine's.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// Bytes of this process that are in memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Resident {
    pub(crate) total: u64,
    /// Without mapped files, such as libraries.
    pub(crate) private: u64,
}

impl Resident {
    pub(crate) fn now() -> io::Result<Self> {
        Self::from_statm(&File::open("/proc/self/statm")?)
    }

    pub(crate) fn from_statm(statm: &File) -> io::Result<Self> {
        let mut line = [0; 160];
        let length = statm.read_at(&mut line, 0)?;
        let mut pages = str::from_utf8(&line[..length]).unwrap_or_default().split(' ').skip(1).map(str::parse::<u64>);
        let (Some(Ok(resident)), Some(Ok(shared))) = (pages.next(), pages.next()) else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let page = rustix::param::page_size() as u64;
        Ok(Self { total: resident * page, private: resident.saturating_sub(shared) * page })
    }
}

/// The value after `name` in a file of `name value` lines.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

fn kibibyte_field(file: &str, name: &str) -> Option<u64> {
    Some(field(&fs::read_to_string(file).ok()?, name)? * 1024)
}

/// The highest resident set size so far, in bytes: the figure that `/usr/bin/time -v` reports.
pub fn peak_resident() -> u64 {
    kibibyte_field("/proc/self/status", "VmHWM:").unwrap_or(0)
}

/// The least of the machine's figure, and of what `of_level` reads from each control group's folder.
fn within_cgroups(meminfo_field: &str, of_level: fn(&Path) -> Option<u64>) -> u64 {
    let machine = kibibyte_field("/proc/meminfo", meminfo_field).unwrap_or(u64::MAX);
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    machine.min(least_of_cgroups(Path::new("/sys/fs/cgroup"), &membership, of_level).unwrap_or(u64::MAX))
}

/// Bytes that this process could still take, within every control group that it belongs to.
pub fn available() -> u64 {
    within_cgroups("MemAvailable:", level_headroom)
}

/// The machine's memory, or the limit of a control group if that is less.
pub fn total() -> u64 {
    within_cgroups("MemTotal:", level_limit)
}

/// The least from the process's group up to the root. A container sees its own group as the
/// root, so levels that do not exist are skipped.
fn least_of_cgroups(mount: &Path, membership: &str, of_level: fn(&Path) -> Option<u64>) -> Option<u64> {
    let levels = membership.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let root = match controllers {
            "" => mount.to_owned(),
            _ if controllers.split(',').any(|name| name == "memory") => mount.join("memory"),
            _ => return None,
        };
        Some(Path::new(group.trim_start_matches('/')).ancestors().map(move |level| root.join(level)))
    });
    levels.flatten().filter_map(|folder| of_level(&folder)).min()
}

fn number_in(folder: &Path, name: &str) -> Option<u64> {
    fs::read_to_string(folder.join(name)).ok()?.trim().parse().ok()
}

fn level_limit(folder: &Path) -> Option<u64> {
    ["memory.max", "memory.high", "memory.limit_in_bytes"].into_iter().filter_map(|name| number_in(folder, name)).min()
}

/// Usage counts the page cache, which the kernel gives back on demand, so that is taken off.
fn level_headroom(folder: &Path) -> Option<u64> {
    let limit = level_limit(folder)?;
    let usage = number_in(folder, "memory.current").or_else(|| number_in(folder, "memory.usage_in_bytes"))?;
    let stat = fs::read_to_string(folder.join("memory.stat")).unwrap_or_default();
    let cached = |name| field(&stat, &format!("total_{name}")).or_else(|| field(&stat, name)).unwrap_or(0);
    Some(limit.saturating_sub(usage.saturating_sub(cached("active_file") + cached("inactive_file"))))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(folder: &Path, files: &[(&str, &str)]) {
        fs::create_dir_all(folder).unwrap();
        for (name, text) in files {
            fs::write(folder.join(name), text).unwrap();
        }
    }

    #[test]
    fn a_parents_limit_binds_and_cached_files_count_as_free() {
        let mount = tempfile::tempdir().unwrap();
        let stat = "anon 300\nactive_file 100\ninactive_file 400\n";
        write(&mount.path().join("job"), &[("memory.max", "1000\n"), ("memory.current", "800"), ("memory.stat", stat)]);
        write(&mount.path().join("job/step"), &[("memory.max", "max\n"), ("memory.current", "800\n")]);
        assert_eq!(least_of_cgroups(mount.path(), "0::/job/step\n", level_headroom), Some(700));
    }

    #[test]
    fn a_version_1_container_finds_its_limit_at_the_root() {
        let mount = tempfile::tempdir().unwrap();
        write(&mount.path().join("memory"), &[("memory.limit_in_bytes", "900"), ("memory.usage_in_bytes", "200")]);
        assert_eq!(least_of_cgroups(mount.path(), "5:cpu:/\n4:memory:/docker/abc\n", level_headroom), Some(700));
        assert_eq!(least_of_cgroups(mount.path(), "5:cpu:/\n", level_headroom), None);
    }
}
