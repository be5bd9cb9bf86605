//! Parses a Corefile as CoreDNS does, and keeps only what holds no secret.
//!
//! Several plugins take credentials. So arguments are kept only for the plugins and options that the
//! diagnosis reads, and every other plugin is kept by its name alone.

use serde::{Deserialize, Serialize};

/// The plugins of CoreDNS's own build, up to version 1.13.
const PLUGINS: &str = "acl any auto autopath azure bind bufsize cache cancel chaos clouddns debug dns64 dnssec dnstap \
    erratic errors etcd file forward geoip grpc grpc_server header health hosts https https3 import k8s_external kubernetes \
    loadbalance local log loop metadata minimal multisocket nomad nsid on pprof prometheus quic ready reload rewrite root \
    route53 secondary sign template timeouts tls trace transfer tsig view whoami";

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

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SyntaxError {
    /// The server block that begins on this line is never closed.
    UnclosedBlock(usize),
    /// This line has a `}` after a directive, with no `{` for it.
    StrayBrace(usize),
}

struct Token {
    line: usize,
    text: String,
}

/// Splits at white space. Double quotes keep a word together, and `#` starts a comment anywhere else.
fn tokens(text: &str) -> Vec<Token> {
    let mut tokens = Vec::new();
    let mut current = None::<Token>;
    let mut line = 1;
    let mut is_quoted = false;
    let mut is_comment = false;
    let mut is_escaped = false;
    for character in text.trim_start_matches('\u{feff}').chars() {
        if is_quoted {
            if character == '"' && !is_escaped {
                is_quoted = false;
                tokens.extend(current.take());
            } else if let Some(token) = &mut current {
                token.text.push(character);
            }
            is_escaped = character == '\\' && !is_escaped;
        } else if character.is_whitespace() {
            is_comment &= character != '\n';
            tokens.extend(current.take());
        } else if character == '#' || is_comment {
            is_comment = true;
        } else if character == '"' && current.is_none() {
            is_quoted = true;
            current = Some(Token { line, text: String::new() });
        } else {
            current.get_or_insert(Token { line, text: String::new() }).text.push(character);
        }
        line += usize::from(character == '\n');
    }
    tokens.extend(current);
    tokens
}

impl Corefile {
    pub fn parse(text: &str) -> Self {
        let tokens = tokens(text);
        let mut rest = &tokens[..];
        let mut file = Self::default();
        while !rest.is_empty() && file.flaw.is_none() {
            let mut block = ServerBlock::default();
            file.flaw = block.parse(&mut rest).err();
            file.blocks.push(block);
        }
        file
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
            .filter(|zone| !zone.ends_with(".arpa"))
            .collect()
    }

    /// The first directive that whydns cannot see into: an `import`, or a plugin that it does not know.
    pub fn first_opaque(&self) -> Option<&Directive> {
        self.directives().find(|directive| directive.keyword.is_none() || directive.is("import"))
    }
}

impl ServerBlock {
    /// Reads one block from the front of `rest`.
    fn parse(&mut self, rest: &mut &[Token]) -> Result<(), SyntaxError> {
        let first_line = rest[0].line;
        if rest[0].text == "import" {
            self.directives.push(Directive::parse(rest)?);
            return Ok(());
        }
        while let [key, after @ ..] = *rest
            && key.text != "{"
        {
            *rest = after;
            self.root_port = self.root_port.or(root_port(key.text.trim_end_matches(',')));
            if !key.text.ends_with(',') && after.first().is_none_or(|next| next.line != key.line) {
                break;
            }
        }
        let is_braced = rest.first().is_some_and(|token| token.text == "{");
        let ends_in_a_brace = rest.last().is_some_and(|token| token.text == "}");
        *rest = &rest[usize::from(is_braced)..];
        while let [next, after @ ..] = *rest {
            if next.text == "}" {
                *rest = after;
                return Ok(());
            }
            self.directives.push(Directive::parse(rest)?);
        }
        // CoreDNS takes the brace that closes the last directive for that of the block too.
        if is_braced && !ends_in_a_brace {
            Err(SyntaxError::UnclosedBlock(first_line))
        } else {
            Ok(())
        }
    }
}

fn root_port(key: &str) -> Option<u16> {
    let key = key.trim_start_matches("dns://");
    let (zone, port) = key.split_once(':').unwrap_or((key, "53"));
    if matches!(zone, "" | ".") { port.parse().ok() } else { None }
}

impl Directive {
    pub fn is(&self, keyword: &str) -> bool {
        self.keyword.as_deref() == Some(keyword)
    }

    /// Reads one directive, with its block if it has one, from the front of `rest`.
    fn parse(rest: &mut &[Token]) -> Result<Self, SyntaxError> {
        let mut depth = 0_usize;
        let mut length = 1;
        while let Some(token) = rest.get(length) {
            match token.text.as_str() {
                "{" => depth += 1,
                _ if depth == 0 && token.line != rest[length - 1].line => break,
                "}" => depth = depth.checked_sub(1).ok_or(SyntaxError::StrayBrace(token.line))?,
                _ => {}
            }
            length += 1;
        }
        let (own, after) = rest.split_at(length);
        *rest = after;

        let Token { line, text: plugin } = &own[0];
        let Some((_, kept_options)) = READ.iter().find(|(name, _)| name == plugin) else {
            let is_known = PLUGINS.split_whitespace().any(|known| known == plugin);
            return Ok(Self {
                line: *line,
                keyword: is_known.then(|| plugin.clone()),
                ..Self::default()
            });
        };
        let (head, block) =
            own.split_at(own.iter().position(|token| token.text == "{").unwrap_or(own.len()));
        let lines = block.get(1..).unwrap_or_default().chunk_by(|a, b| a.line == b.line);
        let options =
            lines.filter(|words| kept_options.contains(&words[0].text.as_str())).map(Self::of_line);
        Ok(Self { options: options.collect(), ..Self::of_line(head) })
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
