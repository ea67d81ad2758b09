// A real OpenID Connect provider on loopback: node provider.mjs PORT PEOPLE_FILE REDIRECT_URI...
// Each start signs with a new key. Its login page takes any subject, and the file gives the claims.
import { generateKeyPairSync, randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import Provider from "oidc-provider";

const [port, people, ...redirects] = process.argv.slice(2);
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });

const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients: [{ client_id: "loft", client_secret: "s3cret: +%/", redirect_uris: redirects }],
  jwks: { keys: [{ ...privateKey.export({ format: "jwk" }), kid: randomUUID() }] },
  pkce: { required: () => true },
  claims: { openid: ["sub"], profile: ["name", "preferred_username", "groups"], email: ["email"] },
  findAccount: (_, sub) => ({
    accountId: sub,
    claims: () => ({ sub, ...JSON.parse(readFileSync(people, "utf8"))[sub] }),
  }),
});
provider.listen(Number(port), "127.0.0.1", () => console.log("listening"));
