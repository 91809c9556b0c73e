//! What a checkpoint's files are called, and which of several checkpoints is the latest.

use std::path::{Path, PathBuf};

use anybatch_dataset::pbtxt::{Token, tokens};

/// The file in which TensorFlow names a folder's latest checkpoint.
pub(crate) const STATE: &str = "checkpoint";

fn with_suffix(prefix: &Path, suffix: &str) -> PathBuf {
    let mut path = prefix.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

pub(crate) fn index_of(prefix: &Path) -> PathBuf {
    with_suffix(prefix, ".index")
}

pub(crate) fn shard_of(prefix: &Path, shard: usize, shards: usize) -> PathBuf {
    with_suffix(prefix, &format!(".data-{shard:05}-of-{shards:05}"))
}

pub(crate) fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own == extension)
}

pub(crate) fn is_shard(path: &Path) -> bool {
    let numbers = path.extension().and_then(|own| own.to_str()?.strip_prefix("data-")?.split_once("-of-"));
    numbers.is_some_and(|(shard, shards)| shard.parse::<u32>().is_ok() && shards.parse::<u32>().is_ok())
}

/// macOS keeps a file's attributes in another, whose name has `._` before the file's.
pub(crate) fn is_index(path: &Path) -> bool {
    has_extension(path, "index") && path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b"._"))
}

/// `model.ckpt` for `model.ckpt.index`, `model.ckpt.meta` or a data file. Any other path stays as it is.
pub fn prefix_of(path: &Path) -> PathBuf {
    let is_part = has_extension(path, "index") || has_extension(path, "meta") || is_shard(path);
    if is_part { path.with_extension("") } else { path.to_owned() }
}

/// Without its folder, which is often one of another machine.
fn named_in(state: &[u8]) -> Option<String> {
    tokens(&String::from_utf8_lossy(state)).ok()?.windows(2).find_map(|pair| match pair {
        [(_, Token::Word(key)), (_, Token::Word(path))] if key == "model_checkpoint_path" => {
            path.rsplit(['/', '\\']).next().map(str::to_owned)
        }
        _ => None,
    })
}

fn series_and_step(prefix: &Path) -> Option<(&str, u64)> {
    let (series, step) = prefix.to_str()?.rsplit_once('-')?;
    Some((series, step.parse().ok()?))
}

/// The prefix that `state` names, or the only one, or the last of one numbered series. The error lists some of them.
pub(crate) fn latest<'a>(prefixes: &'a [PathBuf], state: &[u8]) -> Result<&'a Path, String> {
    let named = named_in(state).and_then(|name| {
        let mut matches = prefixes.iter().filter(|prefix| prefix.file_name().is_some_and(|own| *own == *name));
        matches.next().filter(|_| matches.next().is_none())
    });
    let last_of_series = || {
        let (series, _) = series_and_step(prefixes.first()?)?;
        let is_one = prefixes.iter().all(|prefix| series_and_step(prefix).is_some_and(|(own, _)| own == series));
        prefixes.iter().max_by_key(|prefix| series_and_step(prefix)).filter(|_| is_one)
    };
    let found = named.or(prefixes.first().filter(|_| prefixes.len() == 1)).or_else(last_of_series);
    found.map(PathBuf::as_path).ok_or_else(|| {
        let some: Vec<_> = prefixes.iter().take(2).map(|prefix| prefix.display().to_string()).collect();
        format!("it has {} checkpoints, such as {}, and none is the latest", prefixes.len(), some.join(" and "))
    })
}
