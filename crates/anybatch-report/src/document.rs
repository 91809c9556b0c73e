//! What every page has around its content.

use maud::{DOCTYPE, Markup, PreEscaped, html};

const POLICY: &str = "default-src 'none'; img-src data:; style-src 'unsafe-inline'";
const GENERATOR: &str = r#"<meta name="generator" content="anybatch">"#;

/// Whether a file that begins so is a page of ours, which may be replaced.
pub fn is_own_page(start: &[u8]) -> bool {
    String::from_utf8_lossy(start).contains(GENERATOR)
}

/// If the page `reloads`, a browser loads it again now and then.
pub(crate) fn document(title: &str, state: &str, reloads: bool, content: &Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                (PreEscaped(GENERATOR))
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                @if reloads { meta http-equiv="refresh" content="30"; }
                title { (title) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body { h1 { (title) small #state { (state) } } (content) }
        }
    };
    page.into_string()
}

/// A table's cell.
pub(crate) fn bar(fraction: f64) -> Markup {
    html! { td.bar { div style=(format!("width:{:.1}%", 100.0 * fraction.clamp(0.0, 1.0))) {} } }
}
