"""Both durable ledgers behind one interface, for the rules that they share."""

from fl_dp import ClientLedger
from fl_dp.privacy.accounting import PrivacyLoss
from fl_dp.privacy.ledger.releases import Budget, Charge, ReleaseLedger

KEY = b"a test key"


class Values:
    def __init__(self, path, cap=1000, epoch="0", key=KEY):
        self.ledger = ClientLedger(1, cap, epoch, key, path)
        self.close = self.ledger.close
        self.charged = self.ledger.lifetime_spent

    def ask(self, number, draw, epoch="0"):
        self.ledger.rotate(epoch)
        return self.ledger.report(number, lambda _: draw())


class Releases:
    def __init__(self, path, cap=1000, epoch="0", key=None):
        self.ledger = ReleaseLedger.open(path, Budget(max_releases=cap), key)
        self.close = self.ledger.close

    def charged(self):
        return self.ledger.lifetime().mu_squared

    def ask(self, number, draw, epoch="0"):
        return self.ledger.release(Charge(f"{number:x}", PrivacyLoss(1.0), "client", epoch), draw)


KINDS = [Values, Releases]
