//! The proxy that the environment names for a URL.

use std::{env, io};

use ureq::Proxy;

/// With its name, in upper or lower case. An empty variable counts as unset.
fn variable(name: &str) -> Option<(String, String)> {
    let with_value = |name: String| env::var(&name).ok().filter(|value| !value.is_empty()).map(|value| (name, value));
    [name.to_owned(), name.to_lowercase()].into_iter().find_map(with_value)
}

/// The variable for the URL's scheme comes before `ALL_PROXY`, as in curl and pip. ureq's own order is the reverse.
pub(crate) fn for_url(url: &str) -> io::Result<Option<Proxy>> {
    let mut names = ["HTTPS_PROXY", "ALL_PROXY", "HTTP_PROXY"];
    if url.to_lowercase().starts_with("http:") {
        names.reverse();
    }
    let Some((name, value)) = names.into_iter().find_map(variable) else { return Ok(None) };
    // The value may hold a password, so it is not shown.
    let invalid =
        |_| io::Error::other(format!("{name} is not a proxy's URL; give it as http://HOST:PORT or socks5://HOST:PORT"));
    let given = Proxy::new(value.trim()).map_err(invalid)?;
    // Only the builder takes exceptions.
    let mut proxy = Proxy::builder(given.protocol()).host(given.host()).port(given.port());
    if let Some(username) = given.username() {
        proxy = proxy.username(username);
    }
    if let Some(password) = given.password() {
        proxy = proxy.password(password);
    }
    let (_, exceptions) = variable("NO_PROXY").unwrap_or_default();
    let exceptions = exceptions.split([',', ' ']).filter(|host| !host.is_empty());
    exceptions.fold(proxy, ureq::ProxyBuilder::no_proxy).build().map(Some).map_err(invalid)
}
