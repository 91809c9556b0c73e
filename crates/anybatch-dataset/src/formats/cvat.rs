//! CVAT's own XML, "CVAT for images": one file for all images.

use std::collections::BTreeMap;
use std::path::Path;

use roxmltree::Node;

use crate::discover::listed::find_images;
use crate::discover::split_files::by_split;
use crate::discover::split_folders;
use crate::formats::Reader;
use crate::io::text::{self, Decoder, quoted};
use crate::io::xml::{self, is_named};
use crate::types::draft::{Classes, Draft, Label, Reading, SplitName, declared_size};
use crate::types::outline::{Drawn, Outline};
use crate::types::{Finding, Format, Size, limits};

pub(super) const READER: Reader = Reader {
    name: "CVAT",
    formats: &[Format::Cvat],
    extensions: &["xml"],
    recognises: |file| is_annotations(&text::peek(file)),
    read_folder: |folder, options, findings| {
        let files = folder.labels(&READER)?;
        Some(read(&by_split(folder.root, &files, findings), options.masks, findings))
    },
    read_file: Some(|file, options, findings| read(&[(SplitName::Train, file)], options.masks, findings)),
    ..Reader::DEFAULT
};

pub(super) fn is_annotations(start: &str) -> bool {
    start.contains("<annotations") && ["<meta", "<image ", "<track "].iter().any(|element| start.contains(element))
}

fn read(files: &[(SplitName, &Path)], masks: bool, findings: &mut Vec<Finding>) -> Result<Reading, Finding> {
    let (mut classes, mut drafts) = (Classes::default(), Vec::new());
    let decoder = Decoder::new(files.iter().map(|(_, file)| *file));
    for &(split, file) in files {
        drafts.extend(xml::read(file, &decoder, "annotations", |root, line_of| {
            File { path: file, line_of, masks, classes: &mut classes, findings }.read(root, split)
        })??);
    }
    split_folders::apply(&mut drafts, findings);
    Ok(Reading { format: Format::Cvat, classes: classes.names, drafts })
}

struct File<'a> {
    path: &'a Path,
    line_of: &'a dyn Fn(Node<'_, '_>) -> u32,
    masks: bool,
    classes: &'a mut Classes,
    findings: &'a mut Vec<Finding>,
}

impl File<'_> {
    fn read(mut self, root: Node<'_, '_>, split: SplitName) -> Result<Vec<Draft>, Finding> {
        if let Some(track) = xml::child(root, "track") {
            let (message, remedy) = ("this is CVAT's export for video", "export it as CVAT for images, or as COCO");
            return Err(Finding::error("unknown-format", self.path, message, remedy).at((self.line_of)(track)));
        }
        let declared = xml::child(root, "meta").into_iter().flat_map(|meta| meta.descendants());
        for name in declared.filter(|node| is_named(*node, "label")).filter_map(|label| xml::value(label, "name")) {
            self.classes.number(&name);
        }

        let mut subsets = BTreeMap::<_, Vec<_>>::new();
        for image in root.children().filter(|node| is_named(*node, "image")) {
            subsets.entry(image.attribute("subset").unwrap_or_default()).or_default().push(image);
        }
        let mut drafts = Vec::new();
        for (subset, images) in subsets {
            let (named, own) = (SplitName::of_path(subset.as_ref()), format!("images/{subset}/"));
            let prefix = if !subset.is_empty() && self.path.with_file_name(&own).is_dir() { &own } else { "" };
            let written = |image: &Node<'_, '_>| format!("{prefix}{}", image.attribute("name").unwrap_or_default());
            let written: Vec<_> = images.iter().map(written).collect();
            let names: Vec<_> =
                written.iter().zip(&images).map(|(name, &image)| (&name[..], (self.line_of)(image))).collect();
            for (image, path) in images.iter().zip(find_images(self.path, named, &names, self.findings)) {
                drafts.extend(path.map(|path| self.draft(*image, Draft::background(named.unwrap_or(split), path))));
            }
        }
        Ok(drafts)
    }

    fn draft(&mut self, image: Node<'_, '_>, background: Draft) -> Draft {
        let size = declared_size(number(image, "width").ok(), number(image, "height").ok());
        let declared = size.map(|size| (size, (self.line_of)(image)));
        let mut draft = Draft { source: self.path.to_owned(), declared, ..background };
        for node in image.children().filter(Node::is_element) {
            let (kind, line) = (node.tag_name().name(), (self.line_of)(node));
            let name = node.attribute("label").map(str::trim).filter(|name| !name.is_empty());
            match name.ok_or("it has no `label`".to_owned()).and_then(|name| Ok((name, outline(node)?))) {
                Ok((name, Some(outline))) => {
                    draft
                        .labels
                        .push(Label { class: self.classes.number(name), ..outline.into_label(line, self.masks) });
                }
                Ok((name, None)) => {
                    let message = format!("the <{kind}> of a {} has no area, and is skipped", quoted(name));
                    self.findings
                        .push(Finding::warning("labels-unused", self.path, message, "draw a box instead").at(line));
                }
                Err(why) => {
                    let error = Finding::error("bad-object", self.path, format!("<{kind}>: {why}"), "export it again");
                    self.findings.push(error.at(line).skippable());
                    draft.lost_labels = true;
                }
            }
        }
        draft
    }
}

fn number(node: Node<'_, '_>, name: &str) -> Result<f64, String> {
    let written = node.attribute(name).ok_or_else(|| format!("it has no `{name}`"))?;
    text::number(written).ok_or_else(|| format!("`{name}` is {}", quoted(written)))
}

fn numbers(node: Node<'_, '_>, name: &str) -> Result<Vec<f64>, String> {
    let written = node.attribute(name).unwrap_or_default().split([',', ';']);
    limits::check_vertices(written.clone().count() / 2)?;
    written.map(|each| text::number(each).ok_or_else(|| format!("`{name}` has {}", quoted(each)))).collect()
}

fn outline(node: Node<'_, '_>) -> Drawn {
    let four = |[a, b, c, d]: [&str; 4]| {
        Ok::<_, String>([number(node, a)?, number(node, b)?, number(node, c)?, number(node, d)?])
    };
    let degrees = node.attribute("rotation").map_or(Ok(0.0), |_| number(node, "rotation"))?;
    match node.tag_name().name() {
        "box" => Outline::rectangle(four(["xtl", "ytl", "xbr", "ybr"])?, degrees),
        "ellipse" => {
            four(["cx", "cy", "rx", "ry"]).and_then(|[x, y, rx, ry]| Outline::ellipse([x, y], [rx, ry], degrees))
        }
        "polygon" => Outline::polygon(numbers(node, "points")?),
        "mask" => {
            let [left, top, width, height] = four(["left", "top", "width", "height"])?;
            // The runs begin outside the mask.
            let runs =
                [false, true].into_iter().cycle().zip(numbers(node, "rle")?.into_iter().map(|count| count as u64));
            Outline::mask([left as i64, top as i64], Size::new(width as u32, height as u32), runs)
        }
        _ => Ok(None),
    }
}
