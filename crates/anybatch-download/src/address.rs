//! Where weights are published.

use anybatch_core::{Error, Result};
use md5::{Digest, Md5};
use ureq::http::Uri;

const DETECTRON2: &str = "https://dl.fbaipublicfiles.com/detectron2/";
/// Where the source tools publish weights. A mirror stands in for these.
const PUBLISHERS: [&str; 4] = [
    DETECTRON2,
    "https://github.com/ultralytics/assets/releases/download/",
    "https://nvidia.box.com/shared/static/",
    "https://storage.googleapis.com/download.tensorflow.org/",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub(crate) url: String,
    /// Its path in the cache and on a mirror: the host, and then the URL's own.
    pub(crate) place: String,
}

impl Address {
    /// An `http://`, `https://` or `detectron2://` address.
    pub fn parse(text: &str) -> Result<Self> {
        let refuse =
            |why: &str| Error::Refused(format!("{text} {why}; give an https://, http:// or detectron2:// URL"));
        let url = match text.strip_prefix("detectron2://") {
            // A query there is for Detectron2's loader, and not for the server.
            Some(name) => format!("{DETECTRON2}{}", name.split('?').next().unwrap_or_default()),
            None => text.replace(' ', "%20"),
        };
        let uri: Uri = url.parse().map_err(|_| refuse("is not a URL"))?;
        let (Some("http" | "https"), Some(host)) = (uri.scheme_str(), uri.host()) else {
            return Err(refuse("cannot be downloaded"));
        };
        let mut parts: Vec<_> = uri.path().split('/').filter(|part| !part.is_empty()).map(str::to_owned).collect();
        if parts.is_empty()
            || parts.iter().map(String::as_str).chain([host]).any(|part| ["", ".", ".."].contains(&part))
        {
            return Err(refuse("does not name a file"));
        }
        // Two queries may give two files, and a query may be long or secret.
        if let Some(query) = uri.query() {
            let hash = u128::from_be_bytes(Md5::digest(query).into());
            parts.insert(parts.len() - 1, format!("{:016x}", hash as u64));
        }
        let host = uri.port().map_or_else(|| host.to_owned(), |port| format!("{host}_{port}"));
        Ok(Self { place: format!("{}/{}", host.to_lowercase(), parts.join("/")), url })
    }

    /// Whether it is one of the source tools' own, which a mirror stands in for.
    pub(crate) fn is_published(&self) -> bool {
        PUBLISHERS.iter().any(|base| self.place.starts_with(base.trim_start_matches("https://")))
    }

    /// Detectron2's model zoo ends a detector's name with the start of its MD5. The others publish no hash.
    pub(crate) fn md5_prefix(&self) -> Option<&str> {
        let name = self.place.strip_prefix(DETECTRON2.trim_start_matches("https://"))?;
        let prefix = name.rsplit_once("/model_final_")?.1.strip_suffix(".pkl")?;
        (prefix.len() == 6 && prefix.bytes().all(|digit| digit.is_ascii_hexdigit())).then_some(prefix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_stays_in_the_cache_and_holds_no_secret() {
        let place = |text| Address::parse(text).map(|address| address.place);
        assert_eq!(place("https://me:secret@Example.test:8443/a b/w.pt").unwrap(), "example.test_8443/a%20b/w.pt");
        let [one, other] = ["http://h.test/w.pt?token=1", "http://h.test/w.pt?token=2"].map(|url| place(url).unwrap());
        assert!(one != other && one.ends_with("/w.pt") && !one.contains("token"), "{one}");
        for bad in ["http://h.test/../w.pt", "http://../w.pt", "http://h.test/", "s3://bucket/w.pt", "https://"] {
            assert!(place(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn only_the_model_zoos_detectors_have_a_hash() {
        let zoo = "detectron2://COCO-Detection/detector/137849458/model_final_280758.pkl?matching=True";
        assert_eq!(Address::parse(zoo).unwrap().md5_prefix(), Some("280758"));
        assert_eq!(Address::parse("detectron2://ImageNetPretrained/MSRA/R-50.pkl").unwrap().md5_prefix(), None);
        assert_eq!(Address::parse("https://h.test/model_final_202401.pkl").unwrap().md5_prefix(), None);
    }
}
