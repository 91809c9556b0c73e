//! Class names in files that are not UTF-8.

use encoding_rs::{EUC_KR, GBK, SHIFT_JIS, WINDOWS_1251, WINDOWS_1252};

use crate::scratch::{Scratch, warnings};
use crate::voc;

#[test]
fn a_list_of_names_is_read_in_its_encoding_and_a_guess_is_told() {
    for (encoding, names) in [
        (GBK, "行人\n汽车\n自行车"),
        (SHIFT_JIS, "歩行者\n自動車\nトラック"),
        (EUC_KR, "사람\n자동차"),
        (WINDOWS_1251, "кошка\nсобака"),
        (WINDOWS_1252, "Fußgänger\ncafé"),
        (WINDOWS_1252, "pêche"),
        (WINDOWS_1252, "maçã\nmaïs"),
    ] {
        let set = Scratch::new();
        let dataset = set
            .image("a.png")
            .write("a.txt", "0 0.5 0.5 0.2 0.4")
            .write("classes.txt", encoding.encode(names).0)
            .open("");
        assert_eq!(dataset.classes.join("\n"), names);
        assert_eq!(warnings(&dataset), vec!["encoding-guessed"; usize::from(encoding != WINDOWS_1252)]);
    }
}

#[test]
fn files_share_one_guess_and_a_declaration_needs_none() {
    let (set, names) = (Scratch::new(), ["安全帽", "汽车", "狗", "自行车", "行人"]);
    let mut rows = "filename,class,xmin,ymin,xmax,ymax\n".to_owned();
    for (index, name) in names.iter().enumerate() {
        set.image(&format!("voc/{index}.png"))
            .write(&format!("voc/{index}.xml"), GBK.encode(&voc::xml(&voc::object(name))).0);
        rows.extend([&index.to_string(), ".png,", name, ",1,2,30,40\n"]);
    }
    assert_eq!(set.open("voc").classes, names);
    assert_eq!(set.write("voc/rows.csv", GBK.encode(&rows).0).open("voc/rows.csv").classes, names);

    let declared = format!("<?xml version='1.0' encoding='GBK'?><annotation>{}</annotation>", voc::object("狗"));
    let set = Scratch::new();
    assert_eq!(set.image("a.png").write("a.xml", GBK.encode(&declared).0).open("").classes, ["狗"]);
}

#[test]
fn utf_16_needs_no_byte_order_mark() {
    for order in [u16::to_le_bytes, u16::to_be_bytes] {
        let (set, names) = (Scratch::new(), "café\r\ndog\x1a".encode_utf16().flat_map(order).collect::<Vec<_>>());
        assert_eq!(
            set.image("a.png").write("a.txt", "0 0.5 0.5 0.2 0.4").write("classes.txt", names).open("").classes,
            ["café", "dog"]
        );
    }
}
