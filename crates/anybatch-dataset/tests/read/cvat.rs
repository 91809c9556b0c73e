use anybatch_dataset::mask::Span;

use crate::every_format::round_trip;
use crate::scratch::{Scratch, assert_says, boxes, sizes, warnings};

/// The shapes begin on line 3.
pub(crate) fn with_shapes(shapes: &str) -> Scratch {
    let set = Scratch::new();
    let labels =
        "<meta><task><labels><label><name>dog</name></label><label><name>cat</name></label></labels></task></meta>";
    let images =
        format!("<image name='a.png' subset='Train'>\n{shapes}</image><image name='a.png' subset='Validation'/>");
    set.image("images/Train/a.png").image("images/Validation/a.png");
    set.write("annotations.xml", format!("<annotations>{labels}\n{images}</annotations>"));
    set
}

#[test]
fn every_shape_with_an_area_is_an_object() {
    let set = with_shapes(
        "<box label='cat' xtl='40' ytl='45' xbr='60' ybr='55' rotation='90'/><tag label='dog'/>
         <polygon label='dog' points='10,10;30,10;20,40'/><ellipse label='dog' cx='50' cy='50' rx='20' ry='10'/>
         <mask label='cat' left='7' top='5' width='3' height='2' rle='1, 3, 2'/><points label='cat' points='1,1'/>",
    );
    let dataset = set.open("");
    assert_eq!((sizes(&dataset), dataset.val.sample(0).path), ([1, 1, 0], &*set.path("images/Validation/a.png")));
    assert_eq!(
        boxes(&dataset.train),
        [(1, [45, 40, 55, 60]), (0, [10, 10, 30, 40]), (0, [30, 40, 70, 60]), (1, [7, 5, 10, 7])]
    );
    let sample = dataset.train.sample(0);
    let spans = [(7, 6), (8, 5), (9, 5)].map(|(x, top)| Span { x, top, bottom: top + 1 });
    assert_eq!(sample.mask(3).unwrap().runs(sample.size).spans(), spans);
    assert_eq!(warnings(&dataset), ["labels-unused", "labels-unused", "mask-missing", "part-ignored", "no-objects"]);
    assert_eq!(round_trip(&dataset).train, dataset.train);
}

#[test]
fn a_bad_shape_is_named_with_its_line() {
    for (shape, words) in [
        ("<mask label='cat' left='0' top='0' width='3' height='2' rle='1, 3'/>", "add up to 4"),
        ("<mask label='cat' left='0' top='0' width='99999' height='99999' rle='0, 9999800001'/>", "limit"),
        ("<polygon label='cat' points='1,2;3'/>", "3 numbers"),
    ] {
        assert_says(&with_shapes(shape).error(""), "bad-object", 3, words);
    }
}
