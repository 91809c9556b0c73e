//! CVAT's own XML, "CVAT for images": one file for all images.

use std::collections::BTreeMap;
use std::path::Path;

use roxmltree::Node;

use crate::discover::listed::find_images;
use crate::discover::split_files::by_split;
use crate::discover::split_folders;
use crate::formats::Reader;
use crate::io::text::{self, quoted};
use crate::io::xml::{self, is_named};
use crate::types::draft::{Classes, Draft, Label, Reading, SplitName, WrittenMask, declared_size};
use crate::types::mask::{RowScanner, Runs, Shape, Span};
use crate::types::{Finding, Format, Size, geometry, limits};

/// The sides of the polygon that stands for an ellipse.
const ELLIPSE_SIDES: u32 = 64;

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
    for &(split, file) in files {
        drafts.extend(xml::read(file, "annotations", |root, line_of| {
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
        for node in image.children().filter(|node| node.is_element() && !is_named(*node, "tag")) {
            let (kind, line) = (node.tag_name().name(), (self.line_of)(node));
            let name = node.attribute("label").map(str::trim).filter(|name| !name.is_empty());
            match name.ok_or("it has no `label`".to_owned()).and_then(|name| Ok((name, outline(node)?))) {
                Ok((name, Some((xyxy, shape)))) => {
                    let mask = shape.filter(|_| self.masks).map(|shape| WrittenMask::Pixels(shape, None));
                    draft.labels.push(Label { mask, ..Label::new(xyxy, self.classes.number(name), line) });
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

type Outline = ([f64; 4], Option<Shape>);

/// The box, and the mask if it is more than that. `None` for lines, points and the like.
fn outline(node: Node<'_, '_>) -> Result<Option<Outline>, String> {
    let four = |[a, b, c, d]: [&str; 4]| {
        Ok::<_, String>([number(node, a)?, number(node, b)?, number(node, c)?, number(node, d)?])
    };
    let degrees = node.attribute("rotation").map_or(Ok(0.0), |_| number(node, "rotation"))?;
    let (sin, cos) = degrees.to_radians().sin_cos();
    let rotated = |[x, y]: [f64; 2], [dx, dy]: [f64; 2]| [x + dx * cos - dy * sin, y + dx * sin + dy * cos];
    let shape = match node.tag_name().name() {
        "box" => return Ok(Some((geometry::rotated(four(["xtl", "ytl", "xbr", "ybr"])?, degrees)?, None))),
        "ellipse" => {
            let [x, y, rx, ry] = four(["cx", "cy", "rx", "ry"])?;
            let angles =
                (0..ELLIPSE_SIDES).map(|side| std::f64::consts::TAU * f64::from(side) / f64::from(ELLIPSE_SIDES));
            Shape::of_written(&[angles
                .flat_map(|angle| rotated([x, y], [rx * angle.cos(), ry * angle.sin()]))
                .collect()])?
        }
        "polygon" => Shape::of_written(&[numbers(node, "points")?])?,
        "mask" => {
            Some(mask(four(["left", "top", "width", "height"])?.map(|side| side as u32), &numbers(node, "rle")?)?)
        }
        _ => None,
    };
    Ok(shape.and_then(|shape| Some((shape.bounds()?, Some(shape)))))
}

/// The runs go along the rows of the mask's own box, and begin outside it.
fn mask([left, top, width, height]: [u32; 4], counts: &[f64]) -> Result<Shape, String> {
    let size = Size::new(width, height);
    let total = counts.iter().fold(0, |total: u64, &count| total.saturating_add(count as u64));
    if Size::new(left.saturating_add(width), top.saturating_add(height)).pixels() > limits::PIXELS_PER_IMAGE
        || width.max(height) > limits::LONGEST_MASK_SIDE
    {
        return Err(format!(
            "the mask is {size} at ({left}, {top}), over the limit of {} pixels",
            limits::PIXELS_PER_IMAGE
        ));
    } else if total != size.pixels() {
        return Err(format!("its runs add up to {total} pixels, but {size} is {}", size.pixels()));
    }
    let (mut scanner, mut row, width) = (RowScanner::new(width), Vec::new(), width as usize);
    for (value, &count) in [0, 1].into_iter().cycle().zip(counts) {
        let mut rest = count as usize;
        while rest > 0 {
            let taken = rest.min(width - row.len());
            row.resize(row.len() + taken, value);
            rest -= taken;
            if row.len() == width {
                scanner.push(&row);
                row.clear();
            }
        }
    }
    let placed = |span: &Span| Span { x: span.x + left, top: span.top + top, bottom: span.bottom + top };
    Ok(Shape::of_runs(&Runs::union_of(scanner.finish().spans().iter().map(placed).collect())))
}
