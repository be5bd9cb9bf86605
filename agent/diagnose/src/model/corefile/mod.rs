//! Parses a Corefile as CoreDNS does, and keeps only what holds no secret.
//!
//! Several plugins take credentials. So arguments are kept only for the plugins and options that the
//! diagnosis reads, and every other plugin is kept by its name alone.

mod outline;
mod review;
mod route;
mod syntax;

use serde::{Deserialize, Serialize};

use self::syntax::{Stanza, Token};

pub use outline::{Outline, is_a_keyword, outline};
pub use review::{Flaw, Remark, Review, review};
pub use route::{CorefileRoute, Handler, Misspelt, Position, RoutedQuery, route, upstreams};
pub use syntax::{Files, SyntaxError};

/// The plugins whose arguments are kept, each with the options of its block that are kept too.
const READ: [(&str, &[&str]); 4] = [
    ("forward", &["except", "max_concurrent"]),
    ("import", &[]),
    ("kubernetes", &["fallthrough", "namespaces"]),
    ("template", &["rcode"]),
];

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Corefile {
    pub blocks: Vec<ServerBlock>,
    /// The first thing that every build of CoreDNS refuses. The blocks end there.
    pub flaw: Option<SyntaxError>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct ServerBlock {
    /// Its port if it is for the root, and so takes what no other block does.
    pub root_port: Option<u16>,
    pub directives: Vec<Directive>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Directive {
    pub line: usize,
    /// The name of a plugin of CoreDNS's own build, or of an option. Any other word is left out.
    pub keyword: Option<String>,
    /// They are in lower case.
    pub arguments: Vec<String>,
    pub options: Vec<Directive>,
}

impl Corefile {
    pub fn parse(text: &str) -> Self {
        let tokens = syntax::tokens(text, "".into());
        let (blocks, flaw) = syntax::blocks(&tokens);
        let blocks = blocks.iter().map(|block| ServerBlock {
            root_port: block
                .keys
                .iter()
                .filter_map(|key| syntax::address(key))
                .find(|(zone, _)| zone == ".")
                .map(|(_, port)| port),
            directives: block.stanzas.iter().map(Directive::of).collect(),
        });
        Self { blocks: blocks.collect(), flaw }
    }

    pub fn directives(&self) -> impl Iterator<Item = &Directive> {
        self.blocks.iter().flat_map(|block| &block.directives)
    }

    /// The directives of one plugin, in every block.
    pub fn of_plugin<'a>(&'a self, plugin: &'a str) -> impl Iterator<Item = &'a Directive> {
        self.directives().filter(move |directive| directive.is(plugin))
    }

    /// The block that takes pods' queries for outside names. One for the root on another port than 53
    /// serves some other purpose, unless it is the only one.
    pub fn root_block(&self) -> Option<&ServerBlock> {
        let for_the_root = self.blocks.iter().filter(|block| block.root_port.is_some());
        for_the_root.min_by_key(|block| block.root_port != Some(53))
    }

    /// The upstreams of that block, with the line of their `forward`.
    pub fn upstreams(&self) -> Option<(usize, &[String])> {
        self.root_block()?.directives.iter().find_map(|directive| match &directive.arguments[..] {
            [zone, upstreams @ ..] if directive.is("forward") && zone == "." => {
                Some((directive.line, upstreams))
            }
            _ => None,
        })
    }

    /// The domains that the `kubernetes` plugin serves.
    pub fn cluster_domains(&self) -> Vec<&str> {
        let zones = self.of_plugin("kubernetes").flat_map(|directive| &directive.arguments);
        zones
            .map(|zone| zone.trim_end_matches('.'))
            .filter(|zone| !syntax::is_a_reverse_zone(zone))
            .collect()
    }

    /// The first directive that whydns cannot see into: an `import`, or a plugin that it does not know.
    pub fn first_opaque(&self) -> Option<&Directive> {
        self.directives().find(|directive| directive.keyword.is_none() || directive.is("import"))
    }
}

impl Directive {
    pub fn is(&self, keyword: &str) -> bool {
        self.keyword.as_deref() == Some(keyword)
    }

    fn of(stanza: &Stanza<'_>) -> Self {
        let Token { line, text: plugin, .. } = &stanza.head[0];
        let Some((_, kept)) = READ.iter().find(|(name, _)| name == plugin) else {
            return Self {
                line: *line,
                keyword: syntax::is_a_plugin(plugin).then(|| plugin.clone()),
                ..Self::default()
            };
        };
        let options = stanza.options.iter().filter(|words| kept.contains(&words[0].text.as_str()));
        Self {
            options: options.map(|words| Self::of_line(words)).collect(),
            ..Self::of_line(stanza.head)
        }
    }

    fn of_line(words: &[Token]) -> Self {
        // An upstream can be a URL with a user and a password.
        let arguments =
            words[1..].iter().filter(|word| word.text != "}" && !word.text.contains('@'));
        Self {
            line: words[0].line,
            keyword: Some(words[0].text.clone()),
            arguments: arguments.map(|word| word.text.to_lowercase()).collect(),
            options: Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each verdict is what CoreDNS 1.8.4 did with that file.
    #[test]
    fn only_what_coredns_refuses_is_a_syntax_error() {
        for (text, flaw) in [
            (".:53 {\n forward . 192.0.2.1\n", Some(SyntaxError::UnclosedBlock(1))),
            (".:53 {\n forward . 192.0.2.1 }\n", Some(SyntaxError::StrayBrace(2))),
            (".:53 {\n forward . 192.0.2.1\n}\n}\n", None),
            (".:53{\n forward . 192.0.2.1\n}\n", None),
            (".:53 {\n forward . 192.0.2.1 {\n max_concurrent 10\n}\n", None),
            (".:53\nforward . 192.0.2.1\n", None),
            (".:53\n{\n whoami\n}\n", None),
            (
                ".:53 {\n template IN A a.b {\n answer \"{{ .Name }} 60 IN A 1.2.3.4 # x\"\n}\n}\n",
                None,
            ),
            ("(s) {\n whoami\n}\n.:53 {\n import s\n}\n", None),
            ("\u{feff}.:53 {\r\n whoami\r\n}\r\n", None),
            ("a.b,\nc.d {\n whoami\n}\n", None),
            (".:53 {\n whoami#x\n}#y\n", None),
            ("", None),
        ] {
            assert_eq!(Corefile::parse(text).flaw, flaw, "{text}");
        }
    }

    #[test]
    fn a_range_of_addresses_is_no_cluster_domain() {
        let file = Corefile::parse(".:53 {\n kubernetes cluster.local 10.96.0.0/12 ip6.arpa\n}\n");
        assert_eq!(file.cluster_domains(), ["cluster.local"]);
    }

    #[test]
    fn the_upstreams_are_those_of_the_block_that_pods_ask() {
        let file = Corefile::parse(
            "corp.test {\n forward . 10.1.1.1\n}\n.:5353 {\n forward . 10.2.2.2\n}\n\
             dns://.:53 { # the usual\n kubernetes Cluster.Local. in-addr.arpa {\n pods insecure\n }\n forward . 10.3.3.3 10.4.4.4 {\n max_concurrent 9\n }\n}",
        );
        assert_eq!(
            file.upstreams().unwrap(),
            (11, &["10.3.3.3".to_owned(), "10.4.4.4".into()][..])
        );
        assert_eq!(file.cluster_domains(), ["cluster.local"]);
        assert!(file.first_opaque().is_none());
    }

    #[test]
    fn no_secret_is_kept() {
        let file = Corefile::parse(
            ".:53 {\n route53 example.org.:Z1 {\n aws_access_key SECRET1 SECRET2\n }\n etcd {\n credentials root SECRET3\n }\n \
             kubernetes cluster.local {\n endpoint https://SECRET4\n }\n forward . https://me:SECRET5@dns.test\n \
             redis SECRET6\n SECRET7\n tsig {\n secret key. SECRET8\n }\n}\nSECRET9",
        );
        let kept = serde_json::to_string(&file).unwrap();
        assert!(kept.contains("route53") && !kept.to_uppercase().contains("SECRET"), "{kept}");
    }

    #[test]
    fn any_sequence_of_words_is_parsed_to_its_end() {
        let words = ["{", "}", "\n", "\n", ".:53", "import", "forward", ".", "\"", "#", "a,", "\\"];
        let mut random = fastrand::Rng::with_seed(25);
        for _ in 0..20_000 {
            let text =
                Vec::from_iter((0..random.usize(..14)).map(|_| words[random.usize(..words.len())]))
                    .join(" ");
            assert!(Corefile::parse(&text).blocks.len() <= 14, "{text}");
        }
    }
}
