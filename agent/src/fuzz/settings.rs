//! The fuzz target for text that comes from a pod's files, from `/proc` and from the command line.

use crate::flags;
use whydns_core::{facts::resolv_conf::ResolvConf, phrases::quoted, wire::printable};

use super::assert_plain;
use crate::{
    api::filter::{Filter, Selection},
    daemon::{capture::drops, node::pod},
};

/// Gives one input to every parser of such text, and checks that it is safe to print and to quote.
pub fn run(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let file = ResolvConf::read(&text);
    assert!(file.nameservers.len() <= 16 && file.quirks.len() <= 9);
    assert!(pod::uid_in(&text).is_none_or(|uid| uid.is_ascii()));
    drops::functions(input);
    let _ = (flags::duration(&text), flags::qualified(&text));
    let typed = Some(text.to_string());
    let _ = Filter::new(Selection { selector: typed.clone(), name: typed, ..Selection::default() });

    let shown = printable(&text);
    assert_plain(shown.as_bytes());
    assert!(!shown.contains('\n'));
    // A shell must read the quoted text as one word. Either it is in single quotes, with each of
    // its own quotes escaped, or it has no character that is special to a shell.
    let word = quoted(&shown);
    match word.strip_prefix('\'').and_then(|rest| rest.strip_suffix('\'')) {
        Some(inner) => assert!(inner.split(r"'\''").eq(shown.split('\''))),
        None => assert!(!word.contains(|c| " '\"`$;&|<>(){}*?\\!#~".contains(c))),
    }
}

/// Valid text for each parser, for the fuzzer to start from.
pub fn seeds() -> Vec<Vec<u8>> {
    [
        "# x\r\nnameserver 10.0.0.2 ; y\nnameserver fe80::1%eth0\nsearch a b\n",
        "0::/kubepods-burstable-pod0c5e1f2a_1111_4222_8333_9d4e5f6a7b8c.slice\n",
        "10 T other\n20 t ip_rcv_finish_core.constprop.0\n40 T nf_hook_slow\n90 T last\n",
        "1h15m 30.5s",
        "shop/api-7d9",
        "app in (a, b),!x,y!=z,it's",
    ]
    .map(Vec::from)
    .into()
}
