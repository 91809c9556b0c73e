//! Which of a weights file's classes each of the data's classes is.

use std::fs;
use std::path::Path;

/// pytorch-ssd's name for its class 0, which its labels.txt begins with.
pub(crate) const BACKGROUND: &str = "BACKGROUND";
const VOC: &str = "aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person \
    pottedplant sheep sofa train tvmonitor";
const COCO: &str = "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,stop sign,\
    parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,backpack,umbrella,handbag,tie,\
    suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,\
    bottle,wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,\
    chair,couch,potted plant,bed,dining table,toilet,tv,laptop,mouse,remote,keyboard,cell phone,microwave,oven,\
    toaster,sink,refrigerator,book,clock,vase,scissors,teddy bear,hair drier,toothbrush";
const NAMED_AT_MOST: usize = 6;

/// Who wrote a weights file, as far as that says what its classes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Safetensors,
    Detectron2Zoo,
    PytorchSsd,
    Other,
}

#[derive(Clone, Debug)]
pub struct StoredClasses<'a> {
    pub file: &'a Path,
    pub origin: Origin,
    /// By the shape of the file's class layer, without a background.
    pub count: usize,
    pub names: Option<Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pairing {
    /// The index of each class that the file has too, with its index there.
    pub sources: Vec<(usize, usize)>,
    /// What was assumed, or left out.
    pub note: Option<String>,
}

/// The first few, and how many more there are.
pub fn some_of(names: &[String]) -> String {
    let first = names[..names.len().min(NAMED_AT_MOST)].join(", ");
    if names.len() > NAMED_AT_MOST { format!("{first} and {} more", names.len() - NAMED_AT_MOST) } else { first }
}

fn plain(name: &str) -> String {
    name.to_lowercase().replace(|letter: char| letter.is_whitespace() || letter == '_' || letter == '-', "")
}

/// As where a dataset gives only how many classes it has.
fn are_numbers(names: &[String]) -> bool {
    names.iter().enumerate().all(|(index, name)| *name == index.to_string())
}

fn labels_beside(file: &Path) -> Option<Vec<String>> {
    let text = fs::read_to_string(file.with_file_name("labels.txt")).ok()?;
    let mut lines = text.trim_start_matches('\u{feff}').trim().lines();
    (lines.next()?.trim() == BACKGROUND).then(|| lines.map(str::to_owned).collect())
}

/// A name that is spelt the same wins over one that differs in case or spacing.
fn by_name(names: &[String], wanted: &[String]) -> Vec<(usize, usize)> {
    let plain_names: Vec<_> = names.iter().map(|name| plain(name)).collect();
    let source = |name: &String| {
        let loose = plain(name);
        names.iter().position(|own| own == name).or_else(|| plain_names.iter().position(|own| *own == loose))
    };
    wanted.iter().enumerate().filter_map(|(ours, name)| Some((ours, source(name)?))).collect()
}

impl StoredClasses<'_> {
    /// For a file that names no classes: what they must be, and whose they are.
    fn implied(&self, wanted: &[String]) -> Option<(Vec<String>, &'static str)> {
        let fits = |names: &Vec<String>| names.len() == self.count;
        let listed = |list: &str, separator| Some(list.split(separator).map(str::to_owned).collect()).filter(fits);
        match self.origin {
            Origin::Detectron2Zoo => listed(COCO, ',').map(|names| (names, "COCO's")),
            Origin::PytorchSsd => {
                let beside =
                    labels_beside(self.file).filter(fits).map(|names| (names, "those of the labels.txt beside it"));
                // With twenty other classes in the data, the file is more likely for those.
                let is_likely =
                    |voc: &Vec<String>| wanted.len() != self.count || by_name(voc, wanted).len() == self.count;
                beside.or_else(|| listed(VOC, ' ').filter(is_likely).map(|names| (names, "Pascal VOC's")))
            }
            Origin::Safetensors | Origin::Other => None,
        }
    }

    pub fn pair_with(&self, wanted: &[String]) -> Pairing {
        let in_order: Vec<_> =
            (0..self.count).filter(|_| self.count == wanted.len()).map(|index| (index, index)).collect();
        let mut names = self.names.clone().filter(|names| !names.is_empty() && names.len() == self.count);
        if names.as_deref() == Some(wanted) {
            return Pairing { sources: in_order, note: None };
        }
        let mut subject = format!("the {} classes of {}", self.count, self.file.display());
        if names.is_none()
            && let Some((implied, whose)) = self.implied(wanted)
        {
            subject = format!("{subject}, taken to be {whose}");
            names = Some(implied);
        }
        let Some(names) = names.as_ref().filter(|names| !are_numbers(names) && !are_numbers(wanted)) else {
            // Safetensors without names are as a rule the run's own.
            let is_news = !in_order.is_empty() && (self.origin != Origin::Safetensors || names.is_some());
            let note = is_news.then(|| format!("with no names to go by, {subject} are kept in order"));
            return Pairing { sources: in_order, note };
        };
        let sources = by_name(names, wanted);
        let kept: Vec<_> = sources.iter().map(|&(ours, _)| wanted[ours].clone()).collect();
        let note = if sources.is_empty() {
            Some(format!("of {subject}, the data has none: {}", some_of(names)))
        } else {
            (sources != in_order).then(|| format!("of {subject}, these are kept by name: {}", some_of(&kept)))
        };
        Pairing { sources, note }
    }
}
