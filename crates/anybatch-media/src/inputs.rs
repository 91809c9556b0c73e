//! From the paths that a user gives to pictures and videos, each with a name for what is written of it.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use anybatch_core::{Error, Result};
use image::ImageReader;
use walkdir::{DirEntry, WalkDir};

use crate::{Picture, Video};

const JPEGS: [&str; 4] = ["jpg", "jpeg", "jfif", "mpo"];
const OTHER_PICTURES: [&str; 5] = ["png", "bmp", "webp", "tif", "tiff"];
/// Reported rather than skipped silently.
const UNREAD_PICTURES: [&str; 4] = ["heic", "avif", "jp2", "dng"];
const VIDEOS: [&str; 19] = [
    "mp4", "m4v", "mov", "mkv", "webm", "avi", "mpg", "mpeg", "ts", "mts", "m2ts", "wmv", "asf", "flv", "ogv", "3gp",
    "gif", "h264", "y4m",
];

#[derive(Clone, Debug)]
pub struct Input<T> {
    pub source: T,
    /// Where its copy goes, from the output folder. No two are the same.
    pub output: PathBuf,
}

#[derive(Debug, Default)]
pub struct Inputs {
    /// In the order given, and within a folder by name, with numbers taken by value.
    pub pictures: Vec<Input<Picture>>,
    pub videos: Vec<Input<Video>>,
    /// The folders that were searched, canonical.
    pub folders: Vec<PathBuf>,
    /// Images in those folders whose format is not read.
    pub unread: Vec<PathBuf>,
    lossless: bool,
    outputs: HashSet<PathBuf>,
}

fn extension_among(path: &Path, extensions: &[&str]) -> bool {
    let own = path.extension().unwrap_or_default().to_ascii_lowercase();
    extensions.iter().any(|&extension| own == extension)
}

fn is_named_as_picture(path: &Path) -> bool {
    extension_among(path, &JPEGS) || extension_among(path, &OTHER_PICTURES)
}

fn begins_as_picture(path: &Path) -> bool {
    ImageReader::open(path).and_then(ImageReader::with_guessed_format).is_ok_and(|reader| reader.format().is_some())
}

fn is_litter(entry: &DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy();
    entry.depth() > 0 && (name.starts_with('.') || ["__MACOSX", "@eaDir", "lost+found"].contains(&&*name))
}

fn unreadable(path: &Path, why: impl std::fmt::Display) -> Error {
    Error::Refused(format!("cannot read {}: {why}; give an image, a video, or a folder of them", path.display()))
}

impl Inputs {
    /// Searches folders to any depth. Unless copies are to be `lossless`, that of a JPEG is a JPEG.
    pub fn find(paths: &[PathBuf], lossless: bool) -> Result<Self> {
        let mut inputs = Self { lossless, ..Self::default() };
        for path in paths {
            if fs::metadata(path).map_err(|error| unreadable(path, error))?.is_dir() {
                inputs.add_folder(path, paths.len() > 1)?;
            } else if extension_among(path, &VIDEOS) || is_named_as_picture(path) || begins_as_picture(path) {
                inputs.add_file(path, path.file_name().unwrap_or_default().as_ref())?;
            } else {
                return Err(unreadable(
                    path,
                    "it is not a JPEG, PNG, WebP, BMP or TIFF image, and has no video extension",
                ));
            }
        }
        Ok(inputs)
    }

    /// Beside other inputs, its copies go in a folder of its name.
    fn add_folder(&mut self, folder: &Path, has_company: bool) -> Result<()> {
        let real = folder.canonicalize().map_err(|error| unreadable(folder, error))?;
        let prefix = Path::new(real.file_name().filter(|_| has_company).unwrap_or_default());
        let before = self.outputs.len();
        let walk = WalkDir::new(folder).follow_links(true).sort_by(|a, b| {
            let [a, b] = [a, b].map(|entry| (entry.file_type().is_dir(), entry.file_name()));
            a.0.cmp(&b.0).then_with(|| alphanumeric_sort::compare_os_str(a.1, b.1))
        });
        for entry in walk.into_iter().filter_entry(|entry| !is_litter(entry)) {
            let path = match entry {
                Ok(entry) if entry.file_type().is_file() => entry.into_path(),
                Err(error) if error.loop_ancestor().is_none() => return Err(unreadable(folder, error)),
                _ => continue,
            };
            if is_named_as_picture(&path) || extension_among(&path, &VIDEOS) {
                self.add_file(&path, &prefix.join(path.strip_prefix(folder).expect("a walk stays in its folder")))?;
            } else if extension_among(&path, &UNREAD_PICTURES) {
                self.unread.push(path);
            }
        }
        if self.outputs.len() == before {
            return Err(unreadable(folder, "it has no JPEG, PNG, WebP, BMP or TIFF image, and no video"));
        }
        self.folders.push(real);
        Ok(())
    }

    fn add_file(&mut self, path: &Path, name: &Path) -> Result<()> {
        if extension_among(path, &VIDEOS) {
            let output = self.claim(name, "mp4");
            self.videos.push(Input { source: Video::open(path)?, output });
        } else {
            let output = self.claim(name, if !self.lossless && extension_among(name, &JPEGS) { "jpg" } else { "png" });
            self.pictures.push(Input { source: Picture::open(path)?, output });
        }
        Ok(())
    }

    /// `name` with this extension, numbered if another input has that.
    fn claim(&mut self, name: &Path, extension: &str) -> PathBuf {
        let numbered = (2..u32::MAX).map(|number| {
            let mut file = name.file_stem().unwrap_or_default().to_owned();
            file.push(format!("-{number}.{extension}"));
            name.with_file_name(file)
        });
        let mut candidates = [name.with_extension(extension)].into_iter().chain(numbered);
        candidates.find(|candidate| self.outputs.insert(candidate.clone())).expect("some number is free")
    }
}

#[cfg(test)]
mod tests {
    use anybatch_dataset::Size;

    use super::*;

    #[test]
    fn frames_are_in_order_and_no_two_copies_share_a_name() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("shots");
        fs::create_dir_all(folder.join("inner")).unwrap();
        for name in ["inner/1.png", "10.JPG", "9.png", "9.bmp", "._9.png", "scan.heic", "9.txt"] {
            Picture::write(&folder.join(name), &[0; 6], Size::new(2, 1)).unwrap();
        }
        std::os::unix::fs::symlink(&folder, folder.join("loop")).unwrap();
        let outputs = |paths: &[PathBuf], lossless| {
            let inputs = Inputs::find(paths, lossless).unwrap();
            assert_eq!(inputs.unread, [folder.join("scan.heic")]);
            inputs.pictures.iter().map(|input| input.output.display().to_string()).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(outputs(std::slice::from_ref(&folder), false), "9.png 9-2.png 10.jpg inner/1.png");
        assert_eq!(
            outputs(&[folder.join("9.png"), folder.clone()], true),
            "9.png shots/9.png shots/9-2.png shots/10.png shots/inner/1.png"
        );
    }
}
