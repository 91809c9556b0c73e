//! Naming a file that should be an image, and is of no type that is read.

const CONVERT: &str = "convert it, as ImageMagick does with `mogrify -format png FILE`, and remove the original";

/// What the file is, by its first bytes, and the remedy.
pub(super) fn identify(start: &[u8]) -> (&'static str, &'static str) {
    let has = |at: usize, bytes: &[u8]| start.get(at..).is_some_and(|rest| rest.starts_with(bytes));
    let brand = |brands: &[&[u8]]| has(4, b"ftyp") && start.chunks(4).take(8).any(|word| brands.contains(&word));
    let kinds = [
        (brand(&[b"avif", b"avis"]), "it is an AVIF file, which is not supported", CONVERT),
        (brand(&[b"heic", b"heix", b"hevc", b"mif1", b"msf1"]), "it is a HEIC file, which is not supported", CONVERT),
        (has(0, b"GIF8"), "it is a GIF file, which is not supported", CONVERT),
        (has(4, b"jP  ") || has(0, b"\xff\x4f\xff\x51"), "it is a JPEG 2000 file, which is not supported", CONVERT),
        (has(4, b"JXL ") || has(0, b"\xff\x0a"), "it is a JPEG XL file, which is not supported", CONVERT),
        (has(0, b"8BPS"), "it is a Photoshop file, which is not supported", CONVERT),
        (has(128, b"DICM"), "it is a DICOM file, which is not supported", CONVERT),
        (has(0, b"%PDF"), "it is a PDF file, which is not supported", CONVERT),
        (has(4, b"ftyp"), "it is a video", "save its frames as images, or remove it"),
        (has(0, b"version https://git-lfs"), "it is a Git LFS pointer", "run `git lfs pull`"),
        (
            start.trim_ascii_start().starts_with(b"<"),
            "it is a web page or other markup",
            "download the image again, or remove it",
        ),
    ];
    let unknown = ("it is not a JPEG, PNG, WebP, BMP or TIFF file", "replace it with one of these, or remove it");
    kinds.into_iter().find(|(is_so, ..)| *is_so).map_or(unknown, |(_, what, remedy)| (what, remedy))
}
