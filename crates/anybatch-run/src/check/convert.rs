//! Writes what was read as a COCO dataset: `train.json` and its fellows, with their images under `images`.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anybatch_core::{Error, Result};
use anybatch_dataset::{Dataset, Format, Sample, Split, coco, counted};
use anybatch_recipe::Selection;

use super::{accept, inspect_whole, merging, sample, tell};
use crate::backend::{Runtime, Watch};
use crate::events::{Event, Observer};
use crate::store::keep_out_of_dataset;

const IMAGES: &str = "images";
const NAMES: [&str; 4] = [IMAGES, "train.json", "val.json", "test.json"];

/// Returns the JSON files.
pub fn convert(
    data: &Path,
    selection: &Selection,
    seed: u64,
    out: &Path,
    skip_bad: bool,
    runtime: &dyn Runtime,
    observer: &dyn Observer,
) -> Result<Vec<PathBuf>> {
    if selection.balance {
        return Err(Error::Refused("a COCO file cannot repeat an image; give --balance to `anybatch train`".into()));
    }
    let read = |path| accept(inspect_whole(path, None, Default::default(), runtime, observer)?, skip_bad, observer);
    let datasets = selection.paths(data).into_iter().map(read).collect::<Result<_>>()?;
    let mut dataset = merging::merge(datasets, data, selection, true)?.dataset;
    tell(&dataset.warnings, observer);
    sample(&mut dataset, selection, seed);
    let repeats: usize = [&mut dataset.train, &mut dataset.val, &mut dataset.test].map(drop_repeats).iter().sum();
    if repeats > 0 {
        let repeats = counted(repeats, "repeat");
        observer.on(Event::Warning(&format!("each image is written once, without the {repeats} of the same images")));
    }
    if dataset.format == Format::Frames {
        return Err(Error::Refused(format!(
            "{} holds clips of video, which have no labels to convert",
            data.display()
        )));
    }
    keep_out_of_dataset(out, "--out", &dataset.folders)?;
    if let Some(taken) = NAMES.map(|name| out.join(name)).iter().find(|path| path.symlink_metadata().is_ok()) {
        return Err(Error::Refused(format!(
            "{} exists, and is never overwritten; choose another --out",
            taken.display()
        )));
    }
    let watch = Watch::new(runtime, observer);
    let written = write(&dataset, out, &watch);
    watch.finish()?;
    written.map_err(|error| {
        Error::Failed(format!("cannot write {}: {error}; free space there, or choose another --out", out.display()))
    })
}

/// A reader would give one image the objects of all its entries. Returns how many entries go.
fn drop_repeats(split: &mut Split) -> usize {
    let mut objects_of = HashMap::new();
    let kept = split.samples().filter(|sample| {
        let objects: Vec<_> = sample.objects.iter().map(|object| (object.class, object.xyxy)).collect();
        objects_of.insert(sample.image_key(), objects.clone()) != Some(objects)
    });
    let kept: Split = kept.collect();
    std::mem::replace(split, kept).len() - split.len()
}

/// All is written aside and then moved, so a failure leaves nothing that looks whole.
fn write(dataset: &Dataset, out: &Path, watch: &Watch<'_>) -> io::Result<Vec<PathBuf>> {
    fs::create_dir_all(out)?;
    let aside = tempfile::tempdir_in(out)?;
    for (name, split) in dataset.splits().into_iter().filter(|(_, split)| !split.is_empty()) {
        let (folder, mut file_names) = (aside.path().join(IMAGES).join(name), Vec::new());
        let root = common_folder(split);
        for sample in split.samples() {
            file_names.push(place_image(sample, root, &folder)?);
            if watch.progress("converting", file_names.len(), split.len()).is_break() {
                return Err(io::ErrorKind::Interrupted.into());
            }
        }
        let json = File::create(aside.path().join(name).with_extension("json"))?;
        coco::write(BufWriter::new(json), split, &file_names, &dataset.classes)?;
    }
    let made: Vec<_> = NAMES.into_iter().filter(|name| aside.path().join(name).exists()).collect();
    made.iter().try_for_each(|name| fs::rename(aside.path().join(name), out.join(name)))?;
    Ok(made.into_iter().filter(|name| *name != IMAGES).map(|name| out.join(name)).collect())
}

fn common_folder(split: &Split) -> &Path {
    let holds_all = |folder: &&Path| split.samples().all(|sample| sample.path.starts_with(folder));
    split.sample(0).path.ancestors().skip(1).find(holds_all).unwrap_or(Path::new("/"))
}

/// Links the image into `folder`, or takes it out of its shard. Returns its name there.
fn place_image(sample: Sample<'_>, root: &Path, folder: &Path) -> io::Result<String> {
    let parts = sample.path.strip_prefix(root).unwrap_or(sample.path).iter().map(|part| part.to_string_lossy());
    // No name may lead out of the folder, or read as a path of another system.
    let mut name = parts
        .map(|part| if part == ".." { "_".into() } else { part.replace(['\\', '/'], "_") })
        .collect::<Vec<_>>()
        .join("/");
    let mut bytes = vec![0; sample.record.map_or(0, |record| record.length)];
    if let Some(record) = sample.record {
        record.read(&mut bytes)?;
        let extension = image::guess_format(&bytes).ok().and_then(|format| format.extensions_str().first());
        name = format!("{name}-{:06}.{}", record.number, extension.unwrap_or(&"jpg"));
    }
    let path = folder.join(&name);
    fs::create_dir_all(path.parent().unwrap_or(folder))?;
    if sample.record.is_some() {
        io::Write::write_all(&mut File::create_new(path)?, &bytes)?;
    } else if let Err(error) = symlink(sample.path, &path) {
        // A split may list an image twice. Copying onto a link would write into the dataset.
        if error.kind() != io::ErrorKind::AlreadyExists {
            // FAT and some network folders have no links.
            io::copy(&mut File::open(sample.path)?, &mut File::create_new(path)?)?;
        } else if fs::read(&path)? != fs::read(sample.path)? {
            return Err(io::Error::other(format!("two images would be called {name}")));
        }
    }
    Ok(name)
}
