//! One description of a dataset, written in each text format.

use std::fmt::Write;

use anybatch_dataset::Dataset;
use serde_json::{Value, json};

use crate::scratch::Scratch;

/// In alphabetical order, which is the order of formats that have no list.
pub(crate) const CLASSES: [&str; 3] = ["cat", "hot dog, large", "élan"];
pub(crate) const FORMATS: [&str; 7] = ["yolo", "voc", "coco", "cvat", "open-images", "pytorch-ssd", "csv"];
pub(crate) const TOOL_FORMATS: [&str; 5] = ["labelme", "via", "create-ml", "label-studio", "makesense"];

/// A class, and corners in the pixels of a 200x100 image.
pub(crate) type Boxed = (usize, [f64; 4]);
/// The images of train, and those of val.
pub(crate) type Splits = [Vec<Vec<Boxed>>; 2];
/// Each image's split and name, and its objects' class names and corners in tenths of a pixel.
pub(crate) type Contents = Vec<(usize, String, Vec<(String, [i32; 4])>)>;

fn name(split: usize, image: usize) -> String {
    format!("photo {split}é{image}")
}

fn tenths(side: impl Into<f64>) -> i32 {
    (side.into() * 10.0).round() as i32
}

pub(crate) fn intended(splits: &Splits) -> Contents {
    let objects =
        |boxes: &[Boxed]| boxes.iter().map(|(class, xyxy)| (CLASSES[*class].into(), xyxy.map(tenths))).collect();
    let images =
        (0..2).flat_map(|split| splits[split].iter().enumerate().map(move |(image, boxes)| (split, image, boxes)));
    images.map(|(split, image, boxes)| (split, name(split, image), objects(boxes))).collect()
}

pub(crate) fn contents(dataset: &Dataset) -> Contents {
    let mut contents = Contents::new();
    for (split, (_, images)) in dataset.splits().into_iter().enumerate() {
        for sample in images.samples() {
            let objects =
                sample.objects.iter().map(|each| (dataset.classes[each.class as usize].clone(), each.xyxy.map(tenths)));
            contents.push((split, sample.path.file_stem().unwrap().to_str().unwrap().into(), objects.collect()));
        }
    }
    contents.sort();
    contents
}

/// `save` turns each file's text into its bytes.
pub(crate) fn written(format: &str, splits: &Splits, save: impl Fn(&str) -> Vec<u8>) -> Scratch {
    let set = Scratch::new();
    for (split, (folder, images)) in ["train", "valid"].into_iter().zip(splits).enumerate() {
        let images: Vec<_> = images.iter().enumerate().map(|(image, boxes)| (name(split, image), &boxes[..])).collect();
        for (name, _) in &images {
            set.image(&format!("{folder}/{name}.jpg"));
        }
        let each = |extension: &str, text: fn(&[Boxed]) -> String| -> Vec<_> {
            images.iter().map(|(name, boxes)| (format!("{folder}/{name}.{extension}"), text(boxes))).collect()
        };
        let files = match format {
            "yolo" => [each("txt", yolo), vec![("classes.txt".into(), CLASSES.join("\n"))]].concat(),
            "voc" => each("xml", voc),
            "coco" => vec![(format!("{folder}/_annotations.coco.json"), coco(&images))],
            "cvat" => vec![(format!("{folder}.xml"), cvat(&images))],
            "csv" => vec![(format!("{folder}/_annotations.csv"), pixel_table(&images))],
            "labelme" => each("json", labelme),
            "via" => vec![(format!("{folder}/via_region_data.json"), via(&images))],
            "create-ml" => vec![(format!("{folder}/labels.json"), create_ml(&images))],
            "label-studio" => vec![(format!("{folder}/project-1.json"), label_studio(&images))],
            "makesense" => vec![(format!("{folder}/labels.csv"), makesense(&images))],
            "pytorch-ssd" => vec![(format!("sub-{folder}-annotations-bbox.csv"), open_images(&images, true))],
            _ => {
                let names = CLASSES.iter().enumerate().map(|(class, name)| format!("/m/{},\"{name}\"\n", 9 - class));
                let table = (format!("{folder}-annotations-bbox.csv"), open_images(&images, false));
                vec![table, ("class-descriptions-boxable.csv".into(), names.collect())]
            }
        };
        for (file, text) in files {
            set.write(&file, save(&text));
        }
    }
    set
}

fn lines(boxes: &[Boxed], line: impl Fn(usize, [f64; 4]) -> String) -> String {
    boxes.iter().map(|&(class, xyxy)| line(class, xyxy) + "\n").collect()
}

fn yolo(boxes: &[Boxed]) -> String {
    lines(boxes, |class, [x1, y1, x2, y2]| {
        format!("{class} {} {} {} {}", (x1 + x2) / 400.0, (y1 + y2) / 200.0, (x2 - x1) / 200.0, (y2 - y1) / 100.0)
    })
}

fn voc(boxes: &[Boxed]) -> String {
    let objects = lines(boxes, |class, [x1, y1, x2, y2]| {
        let corners = format!("<xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>");
        format!("<object><name>{}</name><bndbox>{corners}</bndbox></object>", CLASSES[class])
    });
    format!("<?xml version=\"1.0\"?>\n<annotation>\n{objects}</annotation>\n")
}

fn coco(images: &[(String, &[Boxed])]) -> String {
    let listed = images.iter().enumerate().map(|(id, (name, _))| json!({"id": id, "file_name": format!("{name}.jpg")}));
    let categories = CLASSES.iter().enumerate().map(|(class, name)| json!({"id": 5 * class, "name": name}));
    let annotations = images.iter().enumerate().map(|(id, (_, boxes))| {
        lines(boxes, |class, [x1, y1, x2, y2]| {
            format!(
                r#"{{"image_id": {id}, "category_id": {}, "bbox": [{x1}, {y1}, {}, {}]}},"#,
                5 * class,
                x2 - x1,
                y2 - y1
            )
        })
    });
    let (listed, categories) = (json!(listed.collect::<Vec<_>>()), json!(categories.collect::<Vec<_>>()));
    let annotations = annotations.collect::<String>();
    format!(
        "{{\"annotations\": [\n{}\n], \"images\": {listed},\n\"categories\": {categories}}}",
        annotations.trim_end_matches([',', '\n'])
    )
}

fn cvat(images: &[(String, &[Boxed])]) -> String {
    let mut text = "<annotations>\n<meta/>\n".to_owned();
    for (name, boxes) in images {
        let boxes = lines(boxes, |class, [x1, y1, x2, y2]| {
            format!(r#"<box label="{}" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>"#, CLASSES[class])
        });
        writeln!(text, "<image name=\"{name}.jpg\" width=\"200\" height=\"100\">\n{boxes}</image>").unwrap();
    }
    text + "</annotations>"
}

fn pixel_table(images: &[(String, &[Boxed])]) -> String {
    let rows = images.iter().map(|(name, boxes)| {
        lines(boxes, |class, [x1, y1, x2, y2]| format!("{name}.jpg,200,100,\"{}\",{x1},{y1},{x2},{y2}", CLASSES[class]))
    });
    format!("filename,width,height,class,xmin,ymin,xmax,ymax\n{}", rows.collect::<String>())
}

fn open_images(images: &[(String, &[Boxed])], has_names: bool) -> String {
    let mut text =
        format!("ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf{}\n", if has_names { ",id,ClassName" } else { "" });
    for (name, boxes) in images {
        text += &lines(boxes, |class, [x1, y1, x2, y2]| {
            let named = if has_names { format!(",/m/{},\"{}\"", 9 - class, CLASSES[class]) } else { String::new() };
            format!("{name},/m/{},{},{},{},{},-1{named}", 9 - class, x1 / 200.0, x2 / 200.0, y1 / 100.0, y2 / 100.0)
        });
        if boxes.is_empty() && has_names {
            writeln!(text, "{name},,,,,,,,").unwrap();
        }
    }
    text
}

fn each_box(boxes: &[Boxed], object: impl Fn(&str, [f64; 4]) -> Value) -> Value {
    boxes.iter().map(|&(class, xyxy)| object(CLASSES[class], xyxy)).collect()
}

fn labelme(boxes: &[Boxed]) -> String {
    let shapes = each_box(
        boxes,
        |label, [x1, y1, x2, y2]| json!({"label": label, "points": [[x2, y1], [x1, y2]], "group_id": null, "shape_type": "rectangle"}),
    );
    format!("{:#}", json!({"shapes": shapes, "imagePath": "..\\old.jpg", "imageHeight": 100, "imageWidth": 200}))
}

fn via(images: &[(String, &[Boxed])]) -> String {
    let entries = images.iter().map(|(name, boxes)| {
        let regions = each_box(boxes, |kind, [x1, y1, x2, y2]| {
            let shape = json!({"name": "rect", "x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1});
            json!({"shape_attributes": shape, "region_attributes": {"animal": kind}})
        });
        (format!("{name}.jpg77"), json!({"filename": format!("{name}.jpg"), "regions": regions, "file_attributes": {}}))
    });
    format!("{:#}", entries.collect::<Value>())
}

fn create_ml(images: &[(String, &[Boxed])]) -> String {
    let entries = images.iter().map(|(name, boxes)| {
        let annotations = each_box(boxes, |label, [x1, y1, x2, y2]| {
            let centred = json!({"x": x1.midpoint(x2), "y": y1.midpoint(y2), "width": x2 - x1, "height": y2 - y1});
            json!({"label": label, "coordinates": centred})
        });
        json!({"image": format!("{name}.jpg"), "annotations": annotations})
    });
    format!("{:#}", entries.collect::<Value>())
}

fn label_studio(images: &[(String, &[Boxed])]) -> String {
    let tasks = images.iter().map(|(name, boxes)| {
        let results = boxes.iter().enumerate().map(|(id, &(class, [x1, y1, x2, y2]))| {
            let value = json!({"x": x1 / 2.0, "y": y1, "width": (x2 - x1) / 2.0, "height": y2 - y1, "rectanglelabels": [CLASSES[class]]});
            json!({"id": id, "from_name": "label", "original_width": 200, "original_height": 100, "value": value})
        });
        let address = format!("/data/upload/3/0a1b2c3d-{}.jpg", name.replace(' ', "%20"));
        json!({"data": {"photo": address}, "annotations": [{"result": results.collect::<Value>()}]})
    });
    format!("{:#}", tasks.collect::<Value>())
}

fn makesense(images: &[(String, &[Boxed])]) -> String {
    let rows = images.iter().map(|(name, boxes)| {
        lines(boxes, |class, [x1, y1, x2, y2]| {
            format!("\"{}\",{x1},{y1},{},{},{name}.jpg,200,100", CLASSES[class], x2 - x1, y2 - y1)
        })
    });
    // It wrote a header only from 2022 on.
    let header = "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\n";
    header.repeat(images.len() % 2) + &rows.collect::<String>()
}
