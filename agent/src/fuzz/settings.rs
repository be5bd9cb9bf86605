//! Text from a pod's files, from `/proc` and from the command line.

use whydns_core::{phrases::quoted, wire::printable};

use super::assert_plain;
use crate::{
    daemon::{
        capture::drops,
        node::{counters, pod, resolv},
    },
    protocol::{
        filter::{Filter, Selection},
        values,
    },
};

pub fn run(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    assert!(resolv::nameservers(&text).len() <= 16);
    assert!(pod::uid_in(&text).is_none_or(|uid| uid.is_ascii()));
    counters::parse_conntrack(&text);
    drops::functions(input);
    let _ = (values::duration(&text), values::qualified(&text));
    let typed = Some(text.to_string());
    let _ = Filter::new(Selection { selector: typed.clone(), name: typed, ..Selection::default() });

    let shown = printable(&text);
    assert_plain(shown.as_bytes());
    assert!(!shown.contains('\n'));
    // A suggested command gets it as one word: outside single quotes there are only escaped ones.
    let word = quoted(&shown);
    match word.strip_prefix('\'').and_then(|rest| rest.strip_suffix('\'')) {
        Some(inner) => assert!(inner.split(r"'\''").eq(shown.split('\''))),
        None => assert!(!word.contains(|c| " '\"`$;&|<>(){}*?\\!#~".contains(c))),
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    [
        "# x\r\nnameserver 10.0.0.2 ; y\nnameserver fe80::1%eth0\nsearch a b\n",
        "0::/kubepods-burstable-pod0c5e1f2a_1111_4222_8333_9d4e5f6a7b8c.slice\n",
        "entries insert_failed drop\n000000ff 00000001 00000011\n000000ff 00000002 00000002\n",
        "10 T other\n20 t ip_rcv_finish_core.constprop.0\n40 T nf_hook_slow\n90 T last\n",
        "1h15m 30.5s",
        "shop/api-7d9",
        "app in (a, b),!x,y!=z,it's",
    ]
    .map(Vec::from)
    .into()
}
