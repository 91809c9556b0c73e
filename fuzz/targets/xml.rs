//! Pascal VOC's and CVAT's XML.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| anybatch_fuzz::read("", &["a.xml"], bytes));
