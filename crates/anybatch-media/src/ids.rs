//! What results call images and classes.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anybatch_core::{Error, Result};
use anybatch_dataset::Size;
use serde::Deserialize;
use serde_json::Value;

use crate::{Inputs, Picture};

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

#[derive(Deserialize)]
struct Listed {
    id: Value,
    #[serde(alias = "file_name")]
    name: String,
    #[serde(default)]
    width: Value,
    #[serde(default)]
    height: Value,
}

/// The annotations are skipped as they are read.
#[derive(Deserialize)]
struct Index {
    images: Vec<Listed>,
    categories: Vec<Listed>,
}

pub struct Ids {
    /// For the pictures in their order. Images past its end are numbered from 1.
    pub(crate) images: Vec<Value>,
    pub(crate) categories: Vec<Value>,
}

fn read(path: &Path) -> std::result::Result<Index, Box<dyn std::error::Error>> {
    let mut reader = BufReader::new(File::open(path)?);
    if reader.fill_buf()?.starts_with(BYTE_ORDER_MARK) {
        reader.consume(BYTE_ORDER_MARK.len());
    }
    Ok(serde_json::from_reader(reader)?)
}

impl Ids {
    pub fn numbered(classes: &[String]) -> Self {
        Self { images: Vec::new(), categories: (1..=classes.len()).map(Value::from).collect() }
    }

    /// Those of a COCO file, by the names of files and classes, so that results can be scored against it.
    pub fn of_file(path: &Path, inputs: &Inputs, classes: &[String]) -> Result<Self> {
        let refuse = |why: String| Error::Refused(format!("--ids {}: {why}", path.display()));
        if let Some(video) = inputs.videos.first() {
            return Err(refuse(format!(
                "frames of {} have no file names; predict on the video in a separate run, without --ids",
                video.source.path.display()
            )));
        }
        let index =
            read(path).map_err(|error| refuse(format!("{error}; give a COCO file of images and categories")))?;
        let category = |class: &String| {
            let listed = index.categories.iter().find(|category| category.name.trim() == class);
            listed
                .map(|category| category.id.clone())
                .ok_or_else(|| refuse(format!("it has no category `{class}`; add it")))
        };
        let mut by_name: HashMap<_, Vec<_>> = HashMap::new();
        for image in &index.images {
            let listed = PathBuf::from(image.name.replace('\\', "/"));
            by_name.entry(listed.file_name().unwrap_or_default().to_owned()).or_default().push((listed, image));
        }
        let mut owners = HashMap::new();
        let mut image = |Picture { path: own, size, .. }: &Picture| {
            let mut alike = by_name.get(own.file_name().unwrap_or_default()).cloned().unwrap_or_default();
            if alike.len() > 1 {
                let whole = std::path::absolute(own).unwrap_or_default();
                alike.retain(|(listed, _)| whole.ends_with(listed));
            }
            let [(_, Listed { id, width, height, .. })] = alike[..] else {
                return Err(refuse(match alike.len() {
                    0 => format!(
                        "it does not list {}; predict only on the images that it lists, or drop --ids",
                        own.display()
                    ),
                    count => format!("{count} of its entries match {}; list the image once", own.display()),
                }));
            };
            let sides =
                width.as_f64().zip(height.as_f64()).map(|(width, height)| Size::new(width as u32, height as u32));
            // Either way round, since it may be the size before EXIF's turn.
            if let Some(other) = sides.filter(|sides| sides.pixels() > 0 && sides.pixels() != size.pixels()) {
                return Err(refuse(format!(
                    "its image {id} is {other}, but {} is {size}; give the original image",
                    own.display()
                )));
            }
            match owners.insert(id.to_string(), own.display().to_string()) {
                Some(other) => Err(refuse(format!("{other} and {} are both image {id}; give one", own.display()))),
                None => Ok(id.clone()),
            }
        };
        Ok(Self {
            images: inputs.pictures.iter().map(|input| image(&input.source)).collect::<Result<_>>()?,
            categories: classes.iter().map(category).collect::<Result<_>>()?,
        })
    }
}
